// The kernels, as the host sees them.
#pragma once

#include <cstdint>

#include "internode/stages/task.hpp"

namespace fanfold::gpu {

// The fewer warps, the more registers each has.
inline constexpr int kMaxPlanningWarps = 16;
inline constexpr int kMaxWarps = 28;
inline constexpr int kMaxDirectWarps = 16;

/// Several ranks in one grid, a row of blocks each. Without `launches`, the grid is one rank's.
struct MergedGrid {
  const protocol::Launch* launches;
  protocol::PerRank<std::uint8_t> ranks;
  /// The host has already waited out the deadline for a rank that is missing.
  bool overdue;
  /// Fused launches stop after planning, since some rank has yet to launch its dispatch.
  bool only_plans;
};

// These two take a protocol::Launch and a MergedGrid.
const void* ring_kernel(protocol::Operation operation, DType dtype);
const void* direct_kernel(protocol::Operation operation, DType dtype);
/// Takes a protocol::Task.
const void* task_kernel(protocol::Step step, DType dtype);
/// Takes a Launch and where to store it. Unlike a copy from the host, a graph can replay it.
const void* staging_kernel();

}  // namespace fanfold::gpu
