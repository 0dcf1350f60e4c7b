// GPU memory that the processes of one domain share.
#pragma once

#include <cstdint>

#include "common/topology.hpp"
#include "fanfold/shared_memory.hpp"

namespace fanfold::gpu {

/// Collective over the whole group. Fills in the views and the warning.
SharedMemory share_memory(const Bootstrap& bootstrap, const Topology& topology, int device,
                          std::int64_t num_bytes);

/// Whether this process may export the GPU's memory to other hosts, which takes an IMEX channel.
bool exports_to_fabric(int device);

}  // namespace fanfold::gpu
