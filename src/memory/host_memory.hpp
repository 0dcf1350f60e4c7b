// Host memory that the processes of one domain share.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "common/topology.hpp"
#include "fanfold/bootstrap.hpp"

namespace fanfold::cpu {

/// Collective over the whole group. Gives this process's view of each rank's memory in its domain.
std::vector<std::shared_ptr<void>> share_memory(const Bootstrap& bootstrap,
                                                const Topology& topology, std::int64_t num_bytes);

}  // namespace fanfold::cpu
