// Where the threads of a local group meet, so that their calls launch as one grid.
//
// A kernel that waits for a rank that has not launched can stall that rank's allocations and lazy
// loads, and a GPU has only 32 queues for kernels that must all run at once.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "cuda/grid.hpp"
#include "cuda/runtime.hpp"

namespace fanfold::gpu {

class Meeting {
 public:
  explicit Meeting(int num_ranks);

  /// Whether a launch on `stream` can only run by way of the meeting.
  [[nodiscard]] bool is_needed(cudaStream_t stream);
  void enter_threads();
  void leave_thread(int rank);

  /// Returns once the launch is queued on `stream`. It goes ahead without the missing ranks when
  /// the deadline passes or `gives_up` says so.
  void launch(const protocol::Launch& launch, const BlockShape& shape, cudaStream_t stream,
              const std::function<bool()>& gives_up);
  /// Counts a call that needs no company.
  void pass(int rank);

 private:
  struct Waiting {
    BlockShape shape;
    int num_blocks;
    cudaStream_t stream;
  };
  struct Seat {
    std::uint64_t calls = 0;
    bool left = false;
    std::optional<Waiting> waiting;
    Event event;
  };

  [[nodiscard]] bool all_have_made(std::uint64_t calls) const;
  void launch_waiting(std::uint64_t calls, bool overdue);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Seat> seats_;
  int num_threads_ = 0;
  std::shared_ptr<void> launches_;
};

}  // namespace fanfold::gpu
