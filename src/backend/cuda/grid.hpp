// The shape of a launch on this GPU.
#pragma once

#include <cuda_runtime_api.h>

#include "backend/backend.hpp"
#include "backend/cuda/kernels.hpp"

namespace fanfold::gpu {

/// What a kernel's blocks look like. Ranks that agree on it can share a grid.
struct BlockShape {
  const void* kernel = nullptr;
  int num_warps = 0;
  int shared_bytes = 0;
  /// Whether the kernel itself waits for the one before it.
  bool may_start_early = false;

  bool operator==(const BlockShape&) const = default;
};

class Device {
 public:
  /// Loads every kernel now: a lazy load could stall behind a kernel that waits for this rank.
  explicit Device(int index);

  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] protocol::Hardware hardware() const { return hardware_; }
  /// Lowers `call.team_size` to what shared memory allows.
  [[nodiscard]] BlockShape fit(protocol::Call& call) const;
  [[nodiscard]] BlockShape fit(protocol::Task& task) const;

 private:
  [[nodiscard]] BlockShape fit_counters(const void* kernel, protocol::Call& call) const;
  [[nodiscard]] BlockShape fit_movers(const void* kernel, protocol::Call& call) const;

  int index_;
  protocol::Hardware hardware_{};
  int shared_bytes_ = 0;
  /// Whether the kernels have bulk copies and wait for earlier kernels. Built for sm_80, they do
  /// neither on any GPU.
  bool has_hopper_code_ = true;
};

void launch_grid(const BlockShape& shape, int num_blocks, int num_ranks,
                 const protocol::Launch& launch, const MergedGrid& merged, cudaStream_t stream);
void launch_task(const BlockShape& shape, const protocol::Task& task, cudaStream_t stream);

}  // namespace fanfold::gpu
