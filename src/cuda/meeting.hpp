// Where the threads of a local group meet, so that their calls launch as one grid.
//
// A kernel that waits for a rank that has not launched can stall that rank's allocations and lazy
// loads, and a GPU has only 32 queues for kernels that must all run at once.
#pragma once

#include <array>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "cuda/grid.hpp"
#include "cuda/runtime.hpp"

namespace fanfold::gpu {

class Meeting {
 public:
  /// One rank's planning and fan-out may be another's single launch, so they come together.
  static constexpr std::size_t kMostLaunches = 2;

  using Mask = protocol::PerRank<std::int32_t>;

  explicit Meeting(int num_ranks);

  /// Whether a launch on `stream` can only run by way of the meeting.
  [[nodiscard]] bool is_needed(cudaStream_t stream);
  void enter_threads();
  void leave_thread(int rank);

  /// Returns once the launches are queued on `stream`. It goes ahead without the missing ranks when
  /// they are masked, the deadline passes or `gives_up` says so.
  void launch(const Device& device, std::span<protocol::Launch> launches, cudaStream_t stream,
              const std::function<bool()>& gives_up);
  /// Counts a call that needs no company.
  void pass(int rank);

 private:
  /// Ranks that need other kernels than the rest get grids of their own, on another stream.
  struct Track {
    std::shared_ptr<CUstream_st> stream = make_stream();
    Event finished;
  };
  struct Seat {
    std::uint64_t calls = 0;
    std::uint64_t waits_at = 0;
    bool left = false;
    /// Empty unless the rank is waiting.
    std::vector<BlockShape> shapes;
    std::array<int, kMostLaunches> num_blocks{};
    cudaStream_t stream = nullptr;
    Event staged;
    /// Where its kernels run, while they wait for launches that the others have yet to make.
    Track* unjoined = nullptr;
  };

  [[nodiscard]] protocol::Launch* staged(std::size_t index) const;
  [[nodiscard]] bool all_have_made(std::uint64_t calls, const Mask& mask) const;
  [[nodiscard]] std::vector<std::vector<int>> form_parties(std::uint64_t calls) const;
  void launch_party(std::span<const int> ranks, std::size_t index, bool overdue,
                    cudaStream_t stream);
  void launch_waiting(std::uint64_t calls, bool overdue);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Seat> seats_;
  std::array<Track, 4> tracks_;
  std::size_t next_track_ = 0;
  int num_threads_ = 0;
  std::shared_ptr<void> launches_;
};

}  // namespace fanfold::gpu
