#include "cuda/meeting.hpp"

#include <algorithm>
#include <array>
#include <utility>

namespace fanfold::gpu {
namespace {

constexpr std::size_t kHardwareQueues = 32;
constexpr std::chrono::milliseconds kPollInterval{20};

void stage(const protocol::Launch& launch, protocol::Launch* to, cudaStream_t stream) {
  constexpr int kThreads = 128;
  std::array<void*, 2> arguments{const_cast<protocol::Launch*>(&launch), &to};
  check(cudaLaunchKernel(staging_kernel(), dim3(1), dim3(kThreads), arguments.data(), 0, stream),
        "launch a kernel");
}

}  // namespace

Meeting::Meeting(int num_ranks)
    : seats_(num_ranks),
      launches_(allocate_device_memory(num_ranks * std::int64_t{sizeof(protocol::Launch)})) {}

bool Meeting::is_needed(cudaStream_t stream) {
  const std::scoped_lock lock(mutex_);
  const bool shared_stream = stream == nullptr || stream == cudaStreamLegacy;
  return num_threads_ > 0 || shared_stream || seats_.size() > kHardwareQueues;
}

void Meeting::enter_threads() {
  const std::scoped_lock lock(mutex_);
  num_threads_ = static_cast<int>(seats_.size());
  for (Seat& seat : seats_) seat.calls = 0;
}

void Meeting::leave_thread(int rank) {
  const std::scoped_lock lock(mutex_);
  seats_[rank].left = true;
  if (--num_threads_ == 0) {
    for (Seat& seat : seats_) {
      seat.left = false;
      seat.calls = 0;
    }
  }
  changed_.notify_all();
}

void Meeting::pass(int rank) {
  const std::scoped_lock lock(mutex_);
  ++seats_[rank].calls;
  changed_.notify_all();
}

bool Meeting::all_have_made(std::uint64_t calls) const {
  return std::ranges::all_of(seats_,
                             [&](const Seat& seat) { return seat.left || seat.calls >= calls; });
}

void Meeting::launch(const protocol::Launch& launch, const BlockShape& shape, cudaStream_t stream,
                     const std::function<bool()>& gives_up) {
  const protocol::Call& call = launch.call;
  Seat& seat = seats_[call.rank];
  stage(launch, static_cast<protocol::Launch*>(launches_.get()) + call.rank, stream);
  seat.event.record(stream);

  const auto deadline = std::chrono::steady_clock::now() + std::chrono::nanoseconds(call.timeout_ns);
  std::unique_lock lock(mutex_);
  seat.waiting = Waiting{shape, call.num_teams, stream};
  const std::uint64_t calls = ++seat.calls;
  const auto can_go = [&] { return !seat.waiting || all_have_made(calls); };
  bool overdue = false;
  for (bool stop = false; !stop && !changed_.wait_for(lock, kPollInterval, can_go);) {
    lock.unlock();
    overdue = std::chrono::steady_clock::now() > deadline;
    stop = overdue || gives_up();
    lock.lock();
  }
  if (seat.waiting) launch_waiting(calls, overdue);
}

void Meeting::launch_waiting(std::uint64_t calls, bool overdue) {
  // Ranks that disagree need different kernels, and those must run together to find that out.
  struct Grid {
    Waiting lead;
    std::vector<int> ranks;
  };
  std::vector<Grid> grids;
  protocol::PerRank<cudaStream_t> streams{};
  for (int rank = 0; rank < static_cast<int>(seats_.size()); ++rank) {
    Seat& seat = seats_[rank];
    if (!seat.waiting || seat.calls != calls) continue;
    const Waiting waiting = *std::exchange(seat.waiting, std::nullopt);
    auto grid = std::ranges::find(grids, waiting.shape, [](const Grid& g) { return g.lead.shape; });
    if (grid == grids.end()) grid = grids.insert(grid, {waiting, {}});
    grid->lead.num_blocks = std::max(grid->lead.num_blocks, waiting.num_blocks);
    grid->ranks.push_back(rank);
    streams[rank] = waiting.stream;
  }
  changed_.notify_all();

  for (const Grid& grid : grids) {
    for (const int rank : grid.ranks) seats_[rank].event.hold_back(grid.lead.stream);
  }
  for (const Grid& grid : grids) {
    Crowd crowd{static_cast<const protocol::Launch*>(launches_.get()), {}, overdue};
    std::ranges::copy(grid.ranks, crowd.ranks.begin());
    launch_grid(grid.lead.shape, grid.lead.num_blocks, static_cast<int>(grid.ranks.size()), {},
                crowd, grid.lead.stream);
  }
  for (const Grid& grid : grids) {
    Event& finished = seats_[grid.ranks.front()].event;
    finished.record(grid.lead.stream);
    for (const int rank : grid.ranks) finished.hold_back(streams[rank]);
  }
}

}  // namespace fanfold::gpu
