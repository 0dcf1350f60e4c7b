#include "cuda/meeting.hpp"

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
      launches_(allocate_device_memory(num_ranks *
                                       std::int64_t{kMostLaunches * sizeof(protocol::Launch)})) {}

protocol::Launch* Meeting::staged(std::size_t index) const {
  return static_cast<protocol::Launch*>(launches_.get()) + index * seats_.size();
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

void Meeting::launch(const Device& device, std::span<protocol::Launch> launches,
                     cudaStream_t stream, const std::function<bool()>& gives_up) {
  const protocol::Call& call = launches.front().call;
  Seat& seat = seats_[call.rank];
  std::vector<BlockShape> shapes;
  for (protocol::Launch& launch : launches) {
    const std::size_t index = shapes.size();
    shapes.push_back(device.fit(launch.call));
    seat.num_blocks.at(index) = launch.call.num_teams;
    stage(launch, staged(index) + call.rank, stream);
  }
  seat.staged.record(stream);

  const auto deadline =
      std::chrono::steady_clock::now() + std::chrono::nanoseconds(call.timeout_ns);
  std::unique_lock lock(mutex_);
  seat.shapes = std::move(shapes);
  seat.stream = stream;
  const std::uint64_t calls = seat.waits_at = seat.calls + 1;
  // A launch that plans and moves rows keeps step with two of another rank's.
  seat.calls += launches.size() + (call.plans && call.num_payloads > 0 ? 1 : 0);
  bool overdue = false;
  bool stop = false;
  Mask mask{};
  const auto wait_until = [&](auto is_ready) {
    while (!stop && !changed_.wait_for(lock, kPollInterval, is_ready)) {
      lock.unlock();
      overdue = std::chrono::steady_clock::now() > deadline;
      stop = overdue || gives_up();
      if (!stop) read_mask(call, stream, mask);
      lock.lock();
    }
  };
  wait_until([&] { return seat.shapes.empty() || all_have_made(calls, mask); });
  if (!seat.shapes.empty()) launch_waiting(calls, overdue);
  // This rank's kernels may need the others' next launch, which a lazy load here would stall.
  wait_until([&] { return all_have_made(seat.calls, mask); });
  if (Track* track = std::exchange(seat.unjoined, nullptr)) {
    track->finished.record(track->stream.get());
    track->finished.hold_back(stream);
  }
}

std::vector<std::vector<int>> Meeting::form_parties(std::uint64_t calls) const {
  std::vector<std::vector<int>> parties;
  for (int rank = 0; rank < static_cast<int>(seats_.size()); ++rank) {
    const Seat& seat = seats_[rank];
    if (seat.shapes.empty() || seat.waits_at != calls) continue;
    // A rank that only plans must not share a grid with one that goes on to wait for its rows.
    const auto party = std::ranges::find_if(parties, [&](const auto& ranks) {
      const Seat& first = seats_[ranks.front()];
      return first.shapes == seat.shapes && first.calls == seat.calls;
    });
    (party == parties.end() ? parties.emplace_back() : *party).push_back(rank);
  }
  return parties;
}

void Meeting::launch_party(std::span<const int> ranks, std::size_t index, bool overdue,
                           cudaStream_t stream) {
  const std::vector<BlockShape>& shapes = seats_[ranks.front()].shapes;
  if (index >= shapes.size()) return;
  Crowd crowd{staged(index), {}, overdue};
  std::ranges::copy(ranks, crowd.ranks.begin());
  int num_blocks = 0;
  for (const int rank : ranks) num_blocks = std::max(num_blocks, seats_[rank].num_blocks.at(index));
  launch_grid(shapes[index], num_blocks, static_cast<int>(ranks.size()), {}, crowd, stream);
}

void Meeting::launch_waiting(std::uint64_t calls, bool overdue) {
  const std::vector<std::vector<int>> parties = form_parties(calls);
  const auto for_each_party = [&](auto action) {
    for (std::size_t i = 0; i < parties.size(); ++i)
      action(parties[i], tracks_.at((next_track_ + i) % tracks_.size()));
  };
  // In this order nothing that waits for a kernel is queued ahead of one that the kernel needs.
  for_each_party([&](const auto& ranks, const Track& track) {
    for (const int rank : ranks) seats_[rank].staged.hold_back(track.stream.get());
  });
  for (std::size_t index = 0; index < kMostLaunches; ++index) {
    for_each_party([&](const auto& ranks, const Track& track) {
      launch_party(ranks, index, overdue, track.stream.get());
    });
  }
  for_each_party([&](const auto& ranks, Track& track) {
    const bool can_finish = all_have_made(seats_[ranks.front()].calls, {});
    if (can_finish) track.finished.record(track.stream.get());
    for (const int rank : ranks) {
      if (can_finish) track.finished.hold_back(seats_[rank].stream);
      seats_[rank].unjoined = can_finish ? nullptr : &track;
      seats_[rank].shapes.clear();
    }
  });
  // A kernel may be waiting for the next meeting's, which must not queue behind it.
  next_track_ += parties.size();
  changed_.notify_all();
}

}  // namespace fanfold::gpu
