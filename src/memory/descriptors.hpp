// File descriptors, and handing them to the other processes of a domain.
#pragma once

#include <unistd.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <utility>
#include <vector>

#include "common/topology.hpp"
#include "fanfold/bootstrap.hpp"

namespace fanfold::cpu {

class File {
 public:
  File() = default;
  explicit File(int descriptor) : descriptor_(descriptor) {}
  File(File&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~File() {
    if (is_open()) close(descriptor_);
  }

  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] bool is_open() const { return descriptor_ >= 0; }

 private:
  int descriptor_ = -1;
};

/// Throws an Error with errno's message unless the system call `succeeded`.
void check_system(bool succeeded, const char* action);

/// Anyone may write to a socket, so a sender shows the one that it was told in an all-gather.
using Secret = std::array<std::uint64_t, 2>;

Secret make_secret();

/// Collective over the whole group. Gives each other rank's file, by its place in the domain. In
/// each domain all ranks have a file or none has. All have just left an all-gather, so one that
/// outlasts `patience` has died.
std::vector<File> pass_around(
    const Bootstrap& bootstrap, const Topology& topology, const File& mine,
    std::chrono::steady_clock::duration patience = std::chrono::seconds(30));

}  // namespace fanfold::cpu
