// Host memory that the processes of one domain share.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "fanfold/bootstrap.hpp"
#include "protocol/topology.hpp"

namespace fanfold::cpu {

/// Processes that have the same one can hand each other files.
struct Host {
  std::array<char, 40> boot_id;
  std::uint64_t network_namespace;

  bool operator==(const Host&) const = default;
};

Host this_host();

/// Collective over the whole group. Gives this process's view of each rank's memory in its domain.
std::vector<std::shared_ptr<void>> share_memory(const Bootstrap& bootstrap,
                                                const Topology& topology, std::int64_t num_bytes);

}  // namespace fanfold::cpu
