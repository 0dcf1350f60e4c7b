// The kernels, as the host sees them. Each takes a protocol::Launch and a Crowd.
#pragma once

#include <cstdint>
#include <vector>

#include "protocol/call.hpp"

namespace fanfold::gpu {

inline constexpr int kMaxWarps = 32;

/// Several ranks in one grid, a row of blocks each. Without `launches`, the grid is one rank's.
struct Crowd {
  const protocol::Launch* launches;
  protocol::PerRank<std::uint8_t> ranks;
  /// The host has already waited out the deadline for a rank that is missing.
  bool overdue;
};

const void* kernel_for(protocol::Operation operation, DType dtype);
/// Takes a Launch and where to store it. Unlike a copy from the host, a graph can replay it.
const void* staging_kernel();
std::vector<const void*> all_kernels();

}  // namespace fanfold::gpu
