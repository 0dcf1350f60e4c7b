// The kernels, as the host sees them. Each takes a protocol::Launch and a Crowd.
#pragma once

#include <cstdint>

#include "protocol/call.hpp"

namespace fanfold::gpu {

// The fewer warps, the more registers each has.
inline constexpr int kMaxPlanningWarps = 32;
inline constexpr int kMaxWarps = 28;
inline constexpr int kMaxDirectWarps = 16;

/// Several ranks in one grid, a row of blocks each. Without `launches`, the grid is one rank's.
struct Crowd {
  const protocol::Launch* launches;
  protocol::PerRank<std::uint8_t> ranks;
  /// The host has already waited out the deadline for a rank that is missing.
  bool overdue;
};

const void* ring_kernel(protocol::Operation operation, DType dtype);
const void* direct_kernel(protocol::Operation operation, DType dtype);
/// Takes a Launch and where to store it. Unlike a copy from the host, a graph can replay it.
const void* staging_kernel();

}  // namespace fanfold::gpu
