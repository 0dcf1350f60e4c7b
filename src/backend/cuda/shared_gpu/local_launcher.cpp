#include "backend/cuda/shared_gpu/local_launcher.hpp"

#include <algorithm>
#include <chrono>
#include <utility>

namespace fanfold::gpu {
namespace {

constexpr std::size_t kHardwareQueues = 32;
constexpr std::chrono::milliseconds kPollInterval{20};

void stage(const protocol::Launch& launch, protocol::Launch* to, cudaStream_t stream) {
  constexpr int kThreads = 128;
  std::array<void*, 2> arguments{const_cast<protocol::Launch*>(&launch), static_cast<void*>(&to)};
  check(cudaLaunchKernel(staging_kernel(), dim3(1), dim3(kThreads), arguments.data(), 0, stream),
        "launch a kernel");
}

/// As the work that is queued on `stream` leaves it. A capture cannot tell.
void read_mask(const protocol::Call& call, cudaStream_t stream, LocalLauncher::Mask& mask) {
  if (call.mask == nullptr || capture_id(stream) != 0) return;
  check(cudaMemcpyAsync(mask.data(), call.mask, call.num_ranks * sizeof(std::int32_t),
                        cudaMemcpyDeviceToHost, stream),
        "read the mask");
  check(cudaStreamSynchronize(stream), "read the mask");
}

}  // namespace

LocalLauncher::LocalLauncher(int num_ranks)
    : ranks_(num_ranks),
      launches_(allocate_device_memory(num_ranks * std::int64_t{sizeof(protocol::Launch)})) {}

protocol::Launch* LocalLauncher::staged() const {
  return static_cast<protocol::Launch*>(launches_.get());
}

bool LocalLauncher::is_needed(cudaStream_t stream) {
  const std::scoped_lock lock(mutex_);
  const bool shared_stream = stream == nullptr || stream == cudaStreamLegacy;
  return num_threads_ > 0 || shared_stream || ranks_.size() > kHardwareQueues;
}

void LocalLauncher::enter_threads() {
  const std::scoped_lock lock(mutex_);
  num_threads_ = static_cast<int>(ranks_.size());
  for (RankState& state : ranks_) state.calls = 0;
}

void LocalLauncher::leave_thread(int rank) {
  const std::scoped_lock lock(mutex_);
  ranks_[rank].left = true;
  if (--num_threads_ == 0) {
    for (RankState& state : ranks_) {
      state.left = false;
      state.calls = 0;
    }
  }
  changed_.notify_all();
}

void LocalLauncher::pass(int rank) {
  const std::scoped_lock lock(mutex_);
  ++ranks_[rank].calls;
  changed_.notify_all();
}

bool LocalLauncher::all_have_made(std::uint64_t calls, const Mask& mask) const {
  for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
    if (!ranks_[rank].left && ranks_[rank].calls < calls && mask.at(rank) == 0) return false;
  }
  return true;
}

bool LocalLauncher::launch(const Device& device, protocol::Launch& launch, cudaStream_t stream,
                           const std::function<bool()>& gives_up) {
  protocol::Call& call = launch.call;
  RankState& state = ranks_[call.rank];
  const BlockShape shape = device.fit(call);
  stage(launch, staged() + call.rank, stream);
  state.staged.record(stream);

  const auto deadline =
      std::chrono::steady_clock::now() + std::chrono::nanoseconds(call.timeout_ns);
  std::unique_lock lock(mutex_);
  state.is_waiting = true;
  state.is_fused = call.is_fused();
  state.shape = shape;
  state.num_blocks = call.num_teams;
  state.stream = stream;
  const std::uint64_t calls = ++state.calls;
  bool overdue = false;
  Mask mask{};
  const auto is_ready = [&] { return !state.is_waiting || all_have_made(calls, mask); };
  for (bool stop = false; !stop && !changed_.wait_for(lock, kPollInterval, is_ready);) {
    lock.unlock();
    overdue = std::chrono::steady_clock::now() > deadline;
    stop = overdue || gives_up();
    if (!stop) read_mask(call, stream, mask);
    lock.lock();
  }
  if (state.is_waiting) launch_waiting(calls, overdue);
  return !state.only_planned;
}

std::vector<std::vector<int>> LocalLauncher::group_by_shape(std::span<const int> ranks) const {
  std::vector<std::vector<int>> grids;
  for (const int rank : ranks) {
    const auto grid = std::ranges::find_if(grids, [&](const auto& members) {
      return ranks_[members.front()].shape == ranks_[rank].shape;
    });
    (grid == grids.end() ? grids.emplace_back() : *grid).push_back(rank);
  }
  return grids;
}

void LocalLauncher::launch_waiting(std::uint64_t calls, bool overdue) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    if (ranks_[rank].is_waiting && ranks_[rank].calls == calls) ranks.push_back(rank);
  }
  const bool only_plans =
      !std::ranges::all_of(ranks, [&](int rank) { return ranks_[rank].is_fused; });
  const std::vector<std::vector<int>> grids = group_by_shape(ranks);
  while (tracks_.size() < grids.size()) tracks_.emplace_back();

  // Streams share hardware queues. So all waits for the ranks come first, then all kernels, and
  // then all waits for the kernels: nothing that a kernel needs is queued behind a wait for it.
  for (std::size_t i = 0; i < grids.size(); ++i) {
    for (const int rank : ranks) ranks_[rank].staged.hold_back(tracks_[i].stream.get());
  }
  for (std::size_t i = 0; i < grids.size(); ++i) {
    MergedGrid merged{staged(), {}, overdue, only_plans};
    std::ranges::copy(grids[i], merged.ranks.begin());
    int num_blocks = 0;
    for (const int rank : grids[i]) num_blocks = std::max(num_blocks, ranks_[rank].num_blocks);
    launch_grid(ranks_[grids[i].front()].shape, num_blocks, static_cast<int>(grids[i].size()), {},
                merged, tracks_[i].stream.get());
  }
  for (std::size_t i = 0; i < grids.size(); ++i) {
    tracks_[i].finished.record(tracks_[i].stream.get());
    for (const int rank : grids[i]) {
      RankState& state = ranks_[rank];
      tracks_[i].finished.hold_back(state.stream);
      state.is_waiting = false;
      state.only_planned = only_plans && state.is_fused;
    }
  }
  changed_.notify_all();
}

}  // namespace fanfold::gpu
