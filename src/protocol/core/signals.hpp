// Sending signals and waiting for them. There is no wait without a deadline.
#pragma once

#include <cstdint>

#include "protocol/core/faults.hpp"

namespace fanfold::protocol {

/// Releases once, then stamps `signal_at(i)` for each i below `count`. Null ones are left out.
template <Signaller W, class SignalAt>
FANFOLD_WORK void publish(W& worker, int count, std::uint64_t stamp, SignalAt signal_at) {
  worker.release();
  for_each_in_worker(worker, count, [&](int i) {
    if (Signal* signal = signal_at(i)) W::signal(*signal, stamp);
  });
}

/// Publishes this call's stamp on `signal_in(window)` of every peer that is not masked.
template <Signaller W, class SignalIn>
FANFOLD_WORK void tell_peers(W& worker, const Context& context, SignalIn signal_in) {
  publish(worker, context.call.num_ranks, stamp_of(context.number), [&](int peer) {
    return context.masked[peer] ? nullptr : &signal_in(*context.windows[peer])[context.call.rank];
  });
}

/// Whether `peer` has refused more calls than this rank, and so will not make this one.
FANFOLD_WORK bool has_rejected(const Context& context, int peer) {
  const std::uint64_t theirs =
      SystemAtomic<std::uint64_t>(context.call.window->rejections[peer]).load(kAcquire);
  return theirs > context.call.header.shared[kRejectionsField];
}

enum class Wait : std::uint8_t { kArrived, kFailed, kMasked };

FANFOLD_WORK SystemAtomic<std::uint64_t> heartbeat_of(const Context& context, int rank) {
  return SystemAtomic<std::uint64_t>(context.windows[rank]->state.heartbeat);
}

/// `start` is when the wait began, or zero for now.
template <Signaller W>
FANFOLD_COLD Wait await_slowly(const Context& context, Signal& signal, std::uint64_t stamp,
                               int peer, std::uint64_t start) {
  // The host's word is a bus away, so short waits leave it alone.
  constexpr std::uint64_t kPatienceNs = 1'000'000;
  // A team that waits for its own rank must outlast that rank's waits for its peers.
  constexpr std::uint64_t kOwnRankTimeouts = 8;
  const Call& call = context.call;
  const bool masks = call.mask != nullptr && peer != call.rank;
  std::uint64_t timeout = call.timeout_ns * (call.mask != nullptr && !masks ? kOwnRankTimeouts : 1);
  const std::uint64_t heartbeat = masks ? heartbeat_of(context, peer).load(kRelaxed) : 0;
  if (start == 0) start = W::now_ns();
  while (true) {
    W::pause(signal, stamp, *call.status);
    if (W::acquire(signal) == stamp) return Wait::kArrived;
    if (must_stop<W>(context)) return Wait::kFailed;
    // A peer that refused a later call has sent all of this one, so look at the signal again.
    if (has_rejected(context, peer) && W::acquire(signal) != stamp) {
      fail(context, {FaultKind::kRejected, peer});
      return Wait::kFailed;
    }
    const std::uint64_t waited = W::now_ns() - start;
    if (waited > kPatienceNs &&
        SystemAtomic<std::uint32_t>(call.status->cancelled).load(kRelaxed) != 0) {
      give_up<W>(context, {FaultKind::kCancelled, call.rank});
      return Wait::kFailed;
    }
    if (masks) heartbeat_of(context, call.rank).store(start + waited, kRelaxed);
    if (waited <= timeout) continue;
    if (!masks) {
      give_up<W>(context, {FaultKind::kTimeout, peer});
      return Wait::kFailed;
    }
    // A peer that is waiting out a dead rank itself gets the time to finish doing so.
    if (timeout == call.timeout_ns && heartbeat_of(context, peer).load(kRelaxed) != heartbeat) {
      timeout *= 3;
      continue;
    }
    mask_on_timeout(context, peer);
    return Wait::kMasked;
  }
}

/// Polls for a while without pausing, which saves a trip to memory once the stamp is there. Only
/// for a worker whose team is idle, since acquiring empties the cache that they share.
template <Signaller W>
FANFOLD_WORK bool arrives_soon(Signal& signal, std::uint64_t stamp) {
  constexpr int kPolls = W::kLanes > 1 ? 64 : 0;
  FANFOLD_ROLLED
  for (int i = 0; i < kPolls; ++i) {
    if (W::acquire(signal) == stamp) return true;
  }
  return false;
}

/// Waits for `stamp` on `count` signals, `per_peer` of them from each peer from `first_peer` on.
/// False means that the rank has failed, and what the signals guard must not be touched.
template <Signaller W>
[[nodiscard]] FANFOLD_WORK bool await(W& worker, const Context& context, Signal* signals, int count,
                                      std::uint64_t stamp, int first_peer = 0, int per_peer = 1) {
  bool arrived = true;
  for (int i = worker.lane(); i < count && arrived; i += W::kLanes) {
    arrived =
        W::acquire(signals[i]) == stamp ||
        await_slowly<W>(context, signals[i], stamp, first_peer + i / per_peer, 0) == Wait::kArrived;
  }
  arrived = worker.ballot(!arrived) == 0;
  worker.acquired();
  return arrived;
}

/// As `await`, for this call's stamp from every peer that is not masked. It may mask more of them.
/// With `waited_ns`, adds the time until each was seen.
template <Signaller W>
[[nodiscard]] FANFOLD_WORK bool await_peers(W& worker, Context& context, PerRank<Signal>& signals,
                                            std::int64_t* waited_ns = nullptr) {
  const std::uint64_t stamp = stamp_of(context.number);
  std::uint64_t start = 0;
  bool failed = false;
  for (int peer = worker.lane(); peer < context.call.num_ranks && !failed; peer += W::kLanes) {
    if (context.masked[peer] || W::acquire(signals[peer]) == stamp) continue;
    if (start == 0) start = W::now_ns();
    const Wait wait = arrives_soon<W>(signals[peer], stamp)
                          ? Wait::kArrived
                          : await_slowly<W>(context, signals[peer], stamp, peer, start);
    failed = wait == Wait::kFailed;
    if (wait == Wait::kMasked) context.masked[peer] = true;
    if (waited_ns != nullptr) {
      RankAtomic<std::int64_t>(waited_ns[peer]).fetch_add(W::now_ns() - start, kRelaxed);
    }
  }
  failed = worker.ballot(failed) != 0;
  worker.acquired();
  return !failed;
}

/// Counts the worker as one of `count`. True for the last, which then sees what all of them wrote.
template <Signaller W>
FANFOLD_WORK bool arrives_last(W& worker, std::uint32_t& counter, int count) {
  worker.sync();
  return count == 1 || in_one_lane(worker, [&] {
           const RankAtomic<std::uint32_t> arrivals(counter);
           const bool last = static_cast<int>(arrivals.fetch_add(1, kAcquireRelease)) == count - 1;
           if (last) arrivals.store(0, kRelaxed);
           return last;
         });
}

}  // namespace fanfold::protocol
