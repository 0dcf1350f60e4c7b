// File descriptors, and handing them to the other processes of a domain.
#pragma once

#include <unistd.h>

#include <utility>
#include <vector>

#include "fanfold/bootstrap.hpp"
#include "protocol/topology.hpp"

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

/// Collective over the whole group. Gives each other rank's file, by its place in the domain. In
/// each domain all ranks have a file or none has.
std::vector<File> pass_around(const Bootstrap& bootstrap, const Topology& topology,
                              const File& mine);

}  // namespace fanfold::cpu
