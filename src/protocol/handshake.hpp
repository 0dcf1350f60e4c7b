// How a call begins and ends, and how ranks agree that they are making the same one.
// A team's first worker runs all of this.
#pragma once

#include <cstdint>

#include "protocol/signals.hpp"

namespace fanfold::protocol {

/// Joins the call, and sets `proceeds` unless the group has ended. True for the rank's first team.
template <Signaller W>
FANFOLD_WORK bool begin_call(W& worker, Context& context) {
  Call& call = context.call;
  for (int peer = worker.lane(); peer < call.num_ranks; peer += W::kLanes) {
    context.windows[peer] = call.window->peers[peer];
  }
  return in_one_lane(worker, [&] {
    State& state = context.state();
    std::uint64_t running = 0;
    RankAtomic<std::uint64_t>(state.launch).compare_exchange_strong(running, call.launch, kRelaxed);
    context.number = SystemAtomic<std::uint64_t>(state.calls).load(kRelaxed) + 1;
    call.header.shared[kRejectionsField] = state.rejections;
    // Streams order eager calls, but nothing stops a user from replaying two graphs at once.
    context.intrudes = running != 0 && running != call.launch;
    if (context.intrudes) give_up<W>(context, {FaultKind::kOverlap, call.rank});
    context.proceeds = !must_stop<W>(context);
    return running == 0;
  });
}

/// For the rank's last team.
template <Signaller W>
FANFOLD_WORK void end_call(W& worker, const Context& context) {
  if (worker.lane() != 0) return;
  State& state = context.state();
  RankAtomic<std::uint32_t>(state.tickets).store(0, kRelaxed);
  RankAtomic<std::uint64_t>(state.launch).store(0, kRelaxed);
  SystemAtomic<std::uint64_t>(state.calls).store(context.number, kRelaxed);
}

/// Stands in for a call that the host refused. It waits for nobody, and if every rank refuses the
/// same call the group goes on.
template <Signaller W>
FANFOLD_WORK void reject_call(W& worker, const Call& call) {
  const std::uint64_t count = in_one_lane(worker, [&] { return ++call.window->state.rejections; });
  for (int peer = worker.lane(); peer < call.num_ranks; peer += W::kLanes) {
    SystemAtomic<std::uint64_t>(call.window->peers[peer]->rejections[call.rank])
        .store(count, kRelease);
  }
}

template <Signaller W>
FANFOLD_WORK void send_headers(W& worker, const Context& context, const Launch& launch) {
  const Call& call = context.call;
  const std::uint64_t copy = context.number % 2;
  for (int peer = worker.lane(); peer < call.num_ranks; peer += W::kLanes) {
    Header& header = context.windows[peer]->headers[copy][call.rank];
    header = call.header;
    if (call.lends) header.lent = launch.lent_as[peer];
  }
  publish(worker, call.num_ranks, stamp_of(context.number),
          [&](int peer) { return &context.windows[peer]->headers_sent[copy][call.rank]; });
}

/// The first field in which two headers differ, or -1.
FANFOLD_WORK int first_difference(const Header& a, const Header& b) {
  int field = -1;
  // Backwards and to the end, so that all loads are in flight together.
  FANFOLD_UNROLL
  for (int i = kNumFields - 1; i >= 0; --i) field = a.shared[i] != b.shared[i] ? i : field;
  return field;
}

/// What is wrong with the call, judged from headers that every rank has.
template <Signaller W>
FANFOLD_WORK Fault judge_headers(W& worker, const Context& context) {
  const Header& mine = context.call.header;
  const PerRank<Header>& headers = context.headers();
  const auto first = [&](auto test) {
    return first_where(worker, context.call.num_ranks, [&](int r) { return test(headers[r]); });
  };
  if (const int peer = first([&](const Header& h) { return first_difference(mine, h) >= 0; });
      peer >= 0) {
    const int field = first_difference(mine, headers[peer]);
    return {FaultKind::kMismatch, peer, field, {mine.shared[field], headers[peer].shared[field]}};
  }
  if (const int peer = first([](const Header& h) { return h.bad_token >= 0; }); peer >= 0) {
    const Header& bad = headers[peer];
    return {bad.bad_count ? FaultKind::kTooManyChoices : FaultKind::kBadId,
            peer,
            bad.bad_token,
            {static_cast<std::uint64_t>(bad.bad_value), mine.shared[kExpertsField]}};
  }
  if (const int wanting = first([](const Header& h) { return h.wants_values; }); wanting >= 0) {
    const int peer = first([](const Header& h) { return h.lacks_values; });
    if (peer >= 0) return {FaultKind::kMissingValues, peer, wanting};
  }
  return {FaultKind::kNone, 0};
}

/// True once all ranks are known to be in this call and to agree on it. All have then finished the
/// call before, so the whole ring is free.
template <Signaller W>
[[nodiscard]] FANFOLD_WORK bool meet_headers(W& worker, const Context& context) {
  Signal* signals = context.call.window->headers_sent[context.number % 2].data();
  if (!await(worker, context, signals, context.call.num_ranks, stamp_of(context.number))) {
    return false;
  }
  const Fault fault = judge_headers(worker, context);
  if (fault.kind != FaultKind::kNone && worker.lane() == 0) fail(context, fault);
  return fault.kind == FaultKind::kNone;
}

}  // namespace fanfold::protocol
