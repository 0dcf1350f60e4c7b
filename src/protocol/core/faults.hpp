// How a rank gives up. Everything here runs in one lane.
//
// Ranks find bad routing, mismatches and overflows by themselves, from the same headers and
// replies. Any other fault sets off the alarm in every window, which ends the waits there.
#pragma once

#include <cstdint>

#include "protocol/core/worker.hpp"

namespace fanfold::protocol {

/// How long ranks get to show that they are alive and merely waiting.
inline constexpr std::uint64_t kLivenessProbeNs = 500'000'000;

struct Alarm {
  FaultKind kind;
  int peer;

  [[nodiscard]] FANFOLD_HD std::uint64_t word() const {
    return static_cast<std::uint64_t>(kind) << 32 | static_cast<std::uint32_t>(peer);
  }
  FANFOLD_HD static Alarm of(std::uint64_t word) {
    return {static_cast<FaultKind>(word >> 32), static_cast<int>(word & UINT32_MAX)};
  }
};

FANFOLD_WORK bool has_failed(Window& window) {
  return SystemAtomic<std::uint32_t>(window.state.failed).load(kRelaxed) != 0;
}

/// True for the one lane of the rank that gets to report its fault.
FANFOLD_WORK bool claim_fault(const Context& context) {
  return SystemAtomic<std::uint32_t>(context.state().failed).exchange(1, kRelaxed) == 0;
}

FANFOLD_WORK void record_fault(Status& status, const Fault& fault) {
  status.fault = fault;
  SystemAtomic<std::uint32_t>(status.faulted).store(1, kRelease);
}

/// For a fault that names ranks by their number in the domain.
FANFOLD_WORK void tell_host(const Context& context, Fault fault) {
  const Call& call = context.call;
  fault.finder = call.first_rank + call.rank;
  fault.peer += call.first_rank;
  record_fault(*call.status, fault);
}

FANFOLD_WORK void sound_alarm(const Context& context, Alarm alarm) {
  for (int peer = 0; peer < context.call.num_ranks; ++peer) {
    // Where ranks mask, the others go on without this one.
    if (context.call.mask != nullptr && peer != context.call.rank) continue;
    SystemAtomic<std::uint64_t>(context.windows[peer]->alarm).store(alarm.word(), kRelease);
  }
}

/// For a fault that every rank finds by itself.
FANFOLD_WORK void fail(const Context& context, const Fault& fault) {
  if (claim_fault(context)) tell_host(context, fault);
}

/// The rank that a wait ran out on may itself be waiting. The one that stopped is the one that
/// neither hears the alarm nor has finished the call.
template <Signaller W>
FANFOLD_WORK Fault call_roll(const Context& context, int suspect) {
  const std::uint64_t start = W::now_ns();
  Signal never{};
  while (true) {
    Fault fault{FaultKind::kTimeout, -1};
    for (int peer = 0; peer < context.call.num_ranks; ++peer) {
      Window& window = *context.windows[peer];
      const std::uint64_t calls = SystemAtomic<std::uint64_t>(window.state.calls).load(kRelaxed);
      if (has_failed(window) || static_cast<std::int64_t>(calls - context.number) >= 0) continue;
      fault.values[peer / 64] |= std::uint64_t{1} << peer % 64;
      if (fault.peer < 0 || peer == suspect) fault.peer = peer;
    }
    if (fault.peer < 0) return {FaultKind::kTimeout, suspect};
    if (W::now_ns() - start > kLivenessProbeNs) return fault;
    W::pause(never, stamp_of(0), *context.call.status);
  }
}

/// For a fault that the peers must be told of, or that one of them has told.
template <Signaller W>
FANFOLD_COLD void give_up(const Context& context, Alarm alarm) {
  if (!claim_fault(context)) return;
  if (alarm.kind == FaultKind::kRelayed) {
    return record_fault(*context.call.status, context.call.window->relayed[alarm.peer]);
  }
  sound_alarm(context, alarm);
  Fault fault{alarm.kind, alarm.peer};
  if (alarm.kind == FaultKind::kTimeout) {
    fault = call_roll<W>(context, alarm.peer);
    // A rank that wakes later finds nobody silent, so leave it the error.
    if (fault.peer != alarm.peer) sound_alarm(context, {fault.kind, fault.peer});
  }
  tell_host(context, fault);
}

/// Leaves `peer` out of this call and all later ones.
FANFOLD_WORK void mask_on_timeout(const Context& context, int peer) {
  RankAtomic<std::int32_t>(context.call.mask[peer]).store(1, kRelaxed);
  SystemAtomic<std::uint32_t>(context.call.status->timed_out[peer]).store(1, kRelaxed);
}

/// Whether this rank or another has given up.
template <Signaller W>
FANFOLD_WORK bool must_stop(const Context& context) {
  const bool failed = has_failed(*context.call.window);
  const SystemAtomic<std::uint64_t> alarm(context.call.window->alarm);
  const bool sounds = alarm.load(kRelaxed) != 0;
  if (sounds && !failed) give_up<W>(context, Alarm::of(alarm.load(kAcquire)));
  return failed || sounds;
}

}  // namespace fanfold::protocol
