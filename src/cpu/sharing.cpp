#include "cpu/sharing.hpp"

#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>

#include "cpu/descriptors.hpp"

namespace fanfold::cpu {
namespace {

std::shared_ptr<void> map(const File& file) {
  struct stat found{};
  check_system(fstat(file.descriptor(), &found) == 0, "map shared memory");
  void* data =
      mmap(nullptr, found.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file.descriptor(), 0);
  check_system(data != MAP_FAILED, "map shared memory");
  return {data, [size = found.st_size](void* mapped) { munmap(mapped, size); }};
}

}  // namespace

Host this_host() {
  Host host{};
  struct stat found{};
  std::ifstream boot_id("/proc/sys/kernel/random/boot_id");
  check_system(boot_id.is_open() && stat("/proc/self/ns/net", &found) == 0,
               "tell from /proc which host this is, so set domain_size");
  boot_id.read(host.boot_id.data(), host.boot_id.size());
  host.network_namespace = found.st_ino;
  return host;
}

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
