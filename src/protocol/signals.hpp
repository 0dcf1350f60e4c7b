// Sending signals and waiting for them. There is no wait without a deadline.
#pragma once

#include <cstdint>

#include "protocol/faults.hpp"

namespace fanfold::protocol {

/// Releases once, then stamps `signal_at(i)` for each i below `count`. Null ones are left out.
template <Signaller W, class SignalAt>
FANFOLD_WORK void publish(W& worker, int count, std::uint64_t stamp, SignalAt signal_at) {
  worker.release();
  for (int i = worker.lane(); i < count; i += W::kLanes) {
    if (Signal* signal = signal_at(i)) W::signal(*signal, stamp);
  }
}

/// Whether `peer` has refused more calls than this rank, and so will not make this one.
FANFOLD_WORK bool has_rejected(const Context& context, int peer) {
  const std::uint64_t theirs =
      SystemAtomic<std::uint64_t>(context.call.window->rejections[peer]).load(kAcquire);
  return theirs > context.call.header.shared[kRejectionsField];
}

template <Signaller W>
FANFOLD_COLD bool await_slowly(const Context& context, Signal& signal, std::uint64_t stamp,
                               int peer) {
  // The host's word is a bus away, so short waits leave it alone.
  constexpr std::uint64_t kPatienceNs = 1'000'000;
  Status& status = *context.call.status;
  const std::uint64_t start = W::now_ns();
  while (true) {
    W::pause(signal, stamp, status);
    if (W::acquire(signal) == stamp) return true;
    if (must_stop<W>(context)) return false;
    // A peer that refused a later call has sent all of this one, so look at the signal again.
    if (has_rejected(context, peer) && W::acquire(signal) != stamp) {
      fail(context, {FaultKind::kRejected, peer});
      return false;
    }
    const std::uint64_t waited = W::now_ns() - start;
    if (waited > kPatienceNs && SystemAtomic<std::uint32_t>(status.cancelled).load(kRelaxed) != 0) {
      give_up<W>(context, {FaultKind::kCancelled, context.call.rank});
      return false;
    }
    if (waited > context.call.timeout_ns) {
      give_up<W>(context, {FaultKind::kTimeout, peer});
      return false;
    }
  }
}

/// Waits for `stamp` on `count` signals, `per_peer` of them from each peer from `first_peer` on.
/// False means that the rank has failed, and what the signals guard must not be touched.
template <Signaller W>
[[nodiscard]] FANFOLD_WORK bool await(W& worker, const Context& context, Signal* signals, int count,
                                      std::uint64_t stamp, int first_peer = 0, int per_peer = 1) {
  bool arrived = true;
  for (int i = worker.lane(); i < count && arrived; i += W::kLanes) {
    arrived = W::acquire(signals[i]) == stamp ||
              await_slowly<W>(context, signals[i], stamp, first_peer + i / per_peer);
  }
  arrived = worker.ballot(!arrived) == 0;
  worker.acquired();
  return arrived;
}

/// Counts the worker as one of `count`. True for the last, which then sees what all of them wrote.
template <Signaller W>
FANFOLD_WORK bool arrives_last(W& worker, std::uint32_t& counter, int count) {
  return in_one_lane(worker, [&] {
    const RankAtomic<std::uint32_t> arrivals(counter);
    const bool last = static_cast<int>(arrivals.fetch_add(1, kAcquireRelease)) == count - 1;
    if (last) arrivals.store(0, kRelaxed);
    return last;
  });
}

}  // namespace fanfold::protocol
