// Waits for all ranks of a local group to make a call, and launches them as one grid.
//
// A kernel that waits for a rank that has not launched can stall that rank's allocations and lazy
// loads, and a GPU has only 32 queues for kernels that must all run at once.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "backend/cuda/grid.hpp"
#include "backend/cuda/runtime.hpp"

namespace fanfold::gpu {

class LocalLauncher {
 public:
  using Mask = protocol::PerRank<std::int32_t>;

  explicit LocalLauncher(int num_ranks);

  /// Whether a launch on `stream` can only run in a merged grid.
  [[nodiscard]] bool is_needed(cudaStream_t stream);
  void enter_threads();
  void leave_thread(int rank);

  /// Returns once the launch is queued on `stream`. It goes ahead without the missing ranks when
  /// they are masked, the deadline passes or `gives_up` says so.
  ///
  /// No kernel is left waiting for a launch that a host has yet to make. So a fused launch only
  /// plans unless all ranks have one, and the result is then false.
  bool launch(const Device& device, protocol::Launch& launch, cudaStream_t stream,
              const std::function<bool()>& gives_up);
  /// Counts a call that is launched alone.
  void pass(int rank);

 private:
  /// Ranks that need other kernels than the rest get grids of their own, on another stream.
  struct Track {
    std::shared_ptr<CUstream_st> stream = make_stream();
    Event finished;
  };
  struct RankState {
    std::uint64_t calls = 0;
    bool left = false;
    bool is_waiting = false;
    bool is_fused = false;
    bool only_planned = false;
    BlockShape shape;
    int num_blocks = 0;
    cudaStream_t stream = nullptr;
    Event staged;
  };

  [[nodiscard]] protocol::Launch* staged() const;
  [[nodiscard]] bool all_have_made(std::uint64_t calls, const Mask& mask) const;
  [[nodiscard]] std::vector<std::vector<int>> group_by_shape(std::span<const int> ranks) const;
  void launch_waiting(std::uint64_t calls, bool overdue);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<RankState> ranks_;
  /// As many as the most grids that have run at once.
  std::deque<Track> tracks_;
  int num_threads_ = 0;
  std::shared_ptr<void> launches_;
};

}  // namespace fanfold::gpu
