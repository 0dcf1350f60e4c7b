#include "memory/host_memory.hpp"

#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>

#include "memory/descriptors.hpp"
#include "memory/forks.hpp"

namespace fanfold::cpu {
namespace {

std::shared_ptr<void> map(const File& file) {
  struct stat found{};
  check_system(fstat(file.descriptor(), &found) == 0, "map shared memory");
  void* data =
      mmap(nullptr, found.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file.descriptor(), 0);
  check_system(data != MAP_FAILED, "map shared memory");
  std::shared_ptr<void> view(data, [size = found.st_size, owner = Process()](void* mapped) {
    if (owner.is_current()) munmap(mapped, size);
  });
  // A data loader's workers would keep the memory after the group has gone.
  check_system(madvise(data, found.st_size, MADV_DONTFORK) == 0, "map shared memory");
  return view;
}

}  // namespace

std::vector<std::shared_ptr<void>> share_memory(const Bootstrap& bootstrap,
                                                const Topology& topology, std::int64_t num_bytes) {
  File mine;
  bootstrap.attempt([&] {
    mine = File(memfd_create("fanfold", MFD_CLOEXEC));
    check_system(mine.is_open() && fchmod(mine.descriptor(), S_IRUSR | S_IWUSR) == 0 &&
                     ftruncate(mine.descriptor(), std::max<std::int64_t>(num_bytes, 1)) == 0,
                 "make shared memory");
  });
  std::vector<File> files = pass_around(bootstrap, topology, mine);
  files[topology.place()] = std::move(mine);
  std::vector<std::shared_ptr<void>> views(files.size());
  bootstrap.attempt([&] { std::ranges::transform(files, views.begin(), map); });
  return views;
}

}  // namespace fanfold::cpu
