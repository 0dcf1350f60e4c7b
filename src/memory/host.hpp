// Telling hosts apart.
#pragma once

#include <sys/stat.h>

#include <array>
#include <cstdint>
#include <fstream>

#include "memory/descriptors.hpp"

namespace fanfold::cpu {

/// Processes that have the same one can hand each other files, and share a loopback interface.
struct Host {
  std::array<char, 40> boot_id;
  std::uint64_t network_namespace;

  bool operator==(const Host&) const = default;
};

inline Host this_host() {
  Host host{};
  struct stat found{};
  std::ifstream boot_id("/proc/sys/kernel/random/boot_id");
  check_system(boot_id.is_open() && stat("/proc/self/ns/net", &found) == 0,
               "tell from /proc which host this is");
  boot_id.read(host.boot_id.data(), host.boot_id.size());
  host.network_namespace = found.st_ino;
  return host;
}

}  // namespace fanfold::cpu
