#include "backend/cuda/shared_gpu/meeting.hpp"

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
void read_mask(const protocol::Call& call, cudaStream_t stream, Meeting::Mask& mask) {
  if (call.mask == nullptr || capture_id(stream) != 0) return;
  check(cudaMemcpyAsync(mask.data(), call.mask, call.num_ranks * sizeof(std::int32_t),
                        cudaMemcpyDeviceToHost, stream),
        "read the mask");
  check(cudaStreamSynchronize(stream), "read the mask");
}

}  // namespace

Meeting::Meeting(int num_ranks)
    : seats_(num_ranks),
      launches_(allocate_device_memory(num_ranks * std::int64_t{sizeof(protocol::Launch)})) {}

protocol::Launch* Meeting::staged() const {
  return static_cast<protocol::Launch*>(launches_.get());
}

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

bool Meeting::all_have_made(std::uint64_t calls, const Mask& mask) const {
  for (std::size_t rank = 0; rank < seats_.size(); ++rank) {
    if (!seats_[rank].left && seats_[rank].calls < calls && mask.at(rank) == 0) return false;
  }
  return true;
}

bool Meeting::launch(const Device& device, protocol::Launch& launch, cudaStream_t stream,
                     const std::function<bool()>& gives_up) {
  protocol::Call& call = launch.call;
  Seat& seat = seats_[call.rank];
  const BlockShape shape = device.fit(call);
  stage(launch, staged() + call.rank, stream);
  seat.staged.record(stream);

  const auto deadline =
      std::chrono::steady_clock::now() + std::chrono::nanoseconds(call.timeout_ns);
  std::unique_lock lock(mutex_);
  seat.is_waiting = true;
  seat.is_fused = call.is_fused();
  seat.shape = shape;
  seat.num_blocks = call.num_teams;
  seat.stream = stream;
  const std::uint64_t calls = ++seat.calls;
  bool overdue = false;
  Mask mask{};
  const auto is_ready = [&] { return !seat.is_waiting || all_have_made(calls, mask); };
  for (bool stop = false; !stop && !changed_.wait_for(lock, kPollInterval, is_ready);) {
    lock.unlock();
    overdue = std::chrono::steady_clock::now() > deadline;
    stop = overdue || gives_up();
    if (!stop) read_mask(call, stream, mask);
    lock.lock();
  }
  if (seat.is_waiting) launch_waiting(calls, overdue);
  return !seat.only_planned;
}

std::vector<std::vector<int>> Meeting::form_parties(std::span<const int> ranks) const {
  std::vector<std::vector<int>> parties;
  for (const int rank : ranks) {
    const auto party = std::ranges::find_if(parties, [&](const auto& members) {
      return seats_[members.front()].shape == seats_[rank].shape;
    });
    (party == parties.end() ? parties.emplace_back() : *party).push_back(rank);
  }
  return parties;
}

void Meeting::launch_waiting(std::uint64_t calls, bool overdue) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(seats_); ++rank) {
    if (seats_[rank].is_waiting && seats_[rank].calls == calls) ranks.push_back(rank);
  }
  const bool only_plans =
      !std::ranges::all_of(ranks, [&](int rank) { return seats_[rank].is_fused; });
  const std::vector<std::vector<int>> parties = form_parties(ranks);
  while (tracks_.size() < parties.size()) tracks_.emplace_back();

  // Streams share hardware queues. So all waits for the ranks come first, then all kernels, and
  // then all waits for the kernels: nothing that a kernel needs is queued behind a wait for it.
  for (std::size_t i = 0; i < parties.size(); ++i) {
    for (const int rank : ranks) seats_[rank].staged.hold_back(tracks_[i].stream.get());
  }
  for (std::size_t i = 0; i < parties.size(); ++i) {
    Crowd crowd{staged(), {}, overdue, only_plans};
    std::ranges::copy(parties[i], crowd.ranks.begin());
    int num_blocks = 0;
    for (const int rank : parties[i]) num_blocks = std::max(num_blocks, seats_[rank].num_blocks);
    launch_grid(seats_[parties[i].front()].shape, num_blocks, static_cast<int>(parties[i].size()),
                {}, crowd, tracks_[i].stream.get());
  }
  for (std::size_t i = 0; i < parties.size(); ++i) {
    tracks_[i].finished.record(tracks_[i].stream.get());
    for (const int rank : parties[i]) {
      Seat& seat = seats_[rank];
      tracks_[i].finished.hold_back(seat.stream);
      seat.is_waiting = false;
      seat.only_planned = only_plans && seat.is_fused;
    }
  }
  changed_.notify_all();
}

}  // namespace fanfold::gpu
