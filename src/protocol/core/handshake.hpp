// How a call begins and ends, and how ranks agree that they are making the same one.
// A team's first worker runs all of this.
#pragma once

#include <cstdint>

#include "common/quantising.hpp"
#include "protocol/core/signals.hpp"
#include "protocol/core/validation.hpp"

namespace fanfold::protocol {

/// Reads the user's mask. A peer that a plan was made without stays out of the calls on it.
template <Signaller W>
FANFOLD_WORK void read_mask(W& worker, Context& context) {
  const Call& call = context.call;
  for_each_in_worker(worker, call.num_ranks, [&](int peer) {
    context.masked[peer] = call.mask != nullptr && peer != call.rank &&
                           (RankAtomic<std::int32_t>(call.mask[peer]).load(kRelaxed) != 0 ||
                            (!call.plans && call.plan.summary->masked[peer]));
  });
  worker.sync();
}

template <Signaller W>
FANFOLD_WORK void read_windows(W& worker, Context& context) {
  for_each_in_worker(worker, context.call.num_ranks,
                     [&](int peer) { context.windows[peer] = context.call.window->peers[peer]; });
}

/// Joins the call. False if the group has ended. The rank's first team gets ticket 0.
template <Signaller W>
FANFOLD_WORK bool begin_call(W& worker, Context& context) {
  Call& call = context.call;
  State& state = context.state();
  const bool reads = worker.lane() == 0;
  // All of these are in flight together, before any is used.
  std::uint64_t running = 0;
  std::uint32_t ticket = 0;
  if (reads) {
    ticket = RankAtomic<std::uint32_t>(state.hop_tickets[0]).fetch_add(1, kRelaxed);
    RankAtomic<std::uint64_t>(state.launch).compare_exchange_strong(running, call.launch, kRelaxed);
  }
  const std::uint64_t calls = SystemAtomic<std::uint64_t>(state.calls).load(kRelaxed);
  const std::uint64_t rejections = state.rejections;
  const bool failed = has_failed(*call.window);
  const std::uint64_t alarm = SystemAtomic<std::uint64_t>(call.window->alarm).load(kRelaxed);
  read_windows(worker, context);
  read_mask(worker, context);

  return in_one_lane(worker, [&] {
    context.number = calls + 1;
    context.ticket = static_cast<int>(ticket);
    context.uses_ring = false;
    call.header.shared[kRejectionsField] = rejections;
    // Streams order eager calls, but nothing stops a user from replaying two graphs at once.
    context.intrudes = running != 0 && running != call.launch;
    if (context.intrudes) give_up<W>(context, {FaultKind::kOverlap, call.rank});
    const bool is_in_doubt = failed || alarm != 0 || context.intrudes;
    return !is_in_doubt || !must_stop<W>(context);
  });
}

/// For the rank's last team.
template <Signaller W>
FANFOLD_WORK void end_call(W& worker, const Context& context) {
  if (worker.lane() != 0) return;
  State& state = context.state();
  RankAtomic<std::uint32_t>(state.tickets).store(0, kRelaxed);
  for (std::uint32_t& tickets : state.hop_tickets) {
    RankAtomic<std::uint32_t>(tickets).store(0, kRelaxed);
  }
  RankAtomic<std::uint64_t>(state.launch).store(0, kRelaxed);
  if (context.call.phase != Phase::kSend) {
    SystemAtomic<std::uint64_t>(state.calls).store(context.number, kRelaxed);
    if (context.call.number_out != nullptr) *context.call.number_out = context.number;
  }
}

/// Stands in for a call that the host refused. It waits for nobody, and if every rank refuses the
/// same call the group goes on.
template <Signaller W>
FANFOLD_WORK void reject_call(W& worker, const Call& call) {
  const std::uint64_t count = in_one_lane(worker, [&] { return ++call.window->state.rejections; });
  for_each_in_worker(worker, call.num_ranks, [&](int peer) {
    SystemAtomic<std::uint64_t>(call.window->peers[peer]->rejections[call.rank])
        .store(count, kRelease);
  });
}

/// Adds to the header what only the device knows of the inputs. Runs in one lane.
FANFOLD_WORK void describe_inputs(Call& call) {
  if (call.global_scale != nullptr) {
    const float scale = *call.global_scale;
    call.header.shared[kQuantisationField] |= std::uint64_t{bits_of(scale)} << 32;
    if (!is_valid_global_scale(scale)) {
      call.header.bad_input = FaultKind::kBadScale;
      call.header.bad_value = bits_of(scale);
    }
  }
  if (call.forward_number != nullptr) {
    call.header.shared[kLineageField] |= *call.forward_number << kLineageArrayBits;
  }
  if (call.plans) return;
  const PlanSummary& summary = *call.plan.summary;
  call.header.shared[kPlanField] = summary.call;
  // A capacity hides from the host that a rank has no rows, and so no values to send.
  if (call.operation == Operation::kFold && !summary.has_rows) call.header.lacks_values = false;
}

template <Signaller W>
FANFOLD_WORK void write_headers(W& worker, const Context& context, const Launch& launch) {
  const Call& call = context.call;
  worker.sync();
  for_each_in_worker(worker, call.num_ranks, [&](int peer) {
    if (context.masked[peer]) return;
    Header& header = context.windows[peer]->headers[context.number % 2][call.rank];
    header = call.header;
    if (call.lends) header.lent = launch.lent_as[peer];
  });
}

template <Signaller W>
FANFOLD_WORK void publish_headers(W& worker, const Context& context) {
  tell_peers(worker, context,
             [&](Window& peer) -> auto& { return peer.headers_sent[context.number % 2]; });
}

/// Runs in one lane.
FANFOLD_COLD inline Fault validate_domain(const Context& context) {
  return validate_headers(context.call.rank, context.call.num_ranks, [&](int peer) {
    return context.masked[peer] ? nullptr : &context.headers()[peer];
  });
}

/// True once all ranks are known to be in this call and to agree on it. All have then finished the
/// call before, so the whole ring is free.
template <Signaller W>
[[nodiscard]] FANFOLD_WORK bool meet_headers(W& worker, Context& context) {
  const Call& call = context.call;
  if (!await_peers(worker, context, call.window->headers_sent[context.number % 2],
                   context.ticket == 0 ? call.waited_ns : nullptr)) {
    return false;
  }
  const PerRank<Header>& headers = context.headers();
  const Header& mine = headers[call.rank];
  bool wrong = false;
  bool wanted = false;
  bool lacking = false;
  bool strays = false;
  for_each_in_worker(worker, call.num_ranks, [&](int peer) {
    const Header& header = context.masked[peer] ? mine : headers[peer];
    wrong |= first_difference(mine, header) >= 0;
    wrong |= header.bad_input != FaultKind::kNone;
    wanted |= header.wants_values;
    lacking |= header.lacks_values;
    strays |= header.path != mine.path;
    strays |= header.stride != mine.stride;
    context.lent[peer] = peer == call.rank ? call.payloads[0].from : header.lent;
    // A direct call on a plan has these from the plan, where a rank that is masked now has rows.
    if (call.plans || call.mask == nullptr) {
      context.num_tokens[peer] = context.masked[peer] ? 0 : header.num_tokens;
    }
  });
  const bool agree =
      worker.ballot(wrong) == 0 && (worker.ballot(wanted) == 0 || worker.ballot(lacking) == 0);
  strays = worker.ballot(strays) != 0;
  if (worker.lane() == 0) {
    context.same_path = !strays;
    if (!agree) fail(context, validate_domain(context));
  }
  worker.sync();
  return agree;
}

}  // namespace fanfold::protocol
