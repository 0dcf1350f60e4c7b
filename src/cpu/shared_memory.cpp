#include "fanfold/shared_memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <string>
#include <system_error>

#include "fanfold/errors.hpp"

namespace fanfold {
namespace {

class File {
 public:
  explicit File(int descriptor) : descriptor_(descriptor) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() {
    if (descriptor_ >= 0) close(descriptor_);
  }
  [[nodiscard]] int descriptor() const { return descriptor_; }

 private:
  int descriptor_;
};

/// How a peer reaches a rank's anonymous file, and knows that it is the right one.
struct Address {
  std::array<char, 40> boot_id;
  std::int64_t num_bytes;
  ino_t inode;
  pid_t process;
  int descriptor;
};

struct Outcome {
  int error;
  int peer;
};

std::shared_ptr<void> map(const Address& address) {
  const std::string path =
      "/proc/" + std::to_string(address.process) + "/fd/" + std::to_string(address.descriptor);
  struct stat found{};
  if (stat(path.c_str(), &found) != 0) return nullptr;
  if (found.st_ino != address.inode) {
    errno = ESRCH;  // the number names another process here, as across containers
    return nullptr;
  }
  const File file(open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (file.descriptor() < 0) return nullptr;
  void* data =
      mmap(nullptr, address.num_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.descriptor(), 0);
  if (data == MAP_FAILED) return nullptr;
  return {data, [size = address.num_bytes](void* mapped) { munmap(mapped, size); }};
}

/// Lets every rank throw when any has failed, so that none is left waiting.
void agree(const Bootstrap& bootstrap, Outcome mine) {
  const std::vector<Outcome> outcomes = bootstrap.gather(mine);
  const auto failed = std::ranges::find_if(outcomes, [](Outcome o) { return o.error != 0; });
  if (failed == outcomes.end()) return;
  throw Error("rank " + std::to_string(failed - outcomes.begin()) +
              " cannot map the shared memory of rank " + std::to_string(failed->peer) + ": " +
              std::generic_category().message(failed->error) +
              "; CPU ranks must run as one user, on one machine and in one process namespace");
}

}  // namespace

std::vector<std::shared_ptr<void>> share_host_memory(const Bootstrap& bootstrap,
                                                     std::int64_t num_bytes) {
  const File file(memfd_create("fanfold", MFD_CLOEXEC));
  Address mine{.boot_id = {},
               .num_bytes = std::max<std::int64_t>(num_bytes, 1),
               .inode = 0,
               .process = getpid(),
               .descriptor = file.descriptor()};
  struct stat made{};
  const bool created =
      file.descriptor() >= 0 && fchmod(file.descriptor(), S_IRUSR | S_IWUSR) == 0 &&
      ftruncate(file.descriptor(), mine.num_bytes) == 0 && fstat(file.descriptor(), &made) == 0;
  Outcome outcome{created ? 0 : errno, bootstrap.rank};
  mine.inode = made.st_ino;
  std::ifstream("/proc/sys/kernel/random/boot_id").read(mine.boot_id.data(), mine.boot_id.size());

  std::vector<std::shared_ptr<void>> views;
  for (const Address& address : bootstrap.gather(mine)) {
    if (outcome.error != 0) break;
    errno = EREMOTE;
    views.push_back(address.boot_id == mine.boot_id ? map(address) : nullptr);
    if (views.back() == nullptr) outcome = {errno, static_cast<int>(views.size()) - 1};
  }
  // Also keeps each file open until all peers have mapped it.
  agree(bootstrap, outcome);
  return views;
}

}  // namespace fanfold
