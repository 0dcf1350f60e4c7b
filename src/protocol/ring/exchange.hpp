// A call that moves rows through the ring, from its first worker to its last.
#pragma once

#include <cstdint>

#include "protocol/core/handshake.hpp"
#include "protocol/core/output.hpp"
#include "protocol/plan/planning.hpp"
#include "protocol/ring/owner.hpp"
#include "protocol/ring/server.hpp"

namespace fanfold::protocol {

inline constexpr int kRingPadRows = 16;

FANFOLD_WORK int count_zeroing_items(const Call& call) {
  return PaddingItems{kRingPadRows}.count(call.plan) +
         UnusedItems{call.cutting.workers}.count(call);
}

template <Mover W>
FANFOLD_WORK void zero_item(W& worker, const Call& call, int index) {
  const PaddingItems padding{kRingPadRows};
  if (index < padding.count(call.plan)) return padding.zero(worker, call, index);
  UnusedItems{call.cutting.workers}.zero(worker, call, index - padding.count(call.plan));
}

/// Run by a team's first worker once the headers have met.
template <Operation kOperation, Mover W>
FANFOLD_WORK void cut_ring(W& worker, Context& context) {
  const Call& call = context.call;
  const PlanSummary& summary = *call.plan.summary;
  constexpr bool kFolds = kOperation == Operation::kFold;
  const int partials = call.invariant ? summary.top_k : least(summary.top_k, call.num_ranks);
  const bool all_lend = first_where(worker, call.num_ranks, [&](int peer) {
                          return peer == call.rank ? !call.lends : context.lent[peer] == nullptr;
                        }) < 0;
  Geometry geometry = cut({call.num_ranks, summary.max_tokens, summary.top_k, call.ring_pitch,
                           kFolds ? partials : 1, all_lend},
                          call.cutting, call.areas.ring_bytes());
  geometry.ring_at = call.areas.ring_at(context.number);
  if (worker.lane() != 0) return;
  context.uses_ring = true;
  context.geometry = geometry;
  context.schedule = {.own_chunks = ceil_div(call.plan.num_tokens, geometry.chunk_tokens),
                      .max_chunks = ceil_div(summary.max_tokens, geometry.chunk_tokens),
                      .num_slots = geometry.num_slots,
                      .lag = geometry.lag,
                      .own_items = 1 + geometry.parts,
                      .serve_items = call.num_ranks * geometry.shares,
                      .pad_items = kFolds ? 0 : count_zeroing_items(call),
                      .drains = kOperation != Operation::kFanOut,
                      .fills = !kFolds};
}

template <Operation kOperation, Mover W>
FANFOLD_WORK void work(W& worker, const Context& context) {
  worker.acquired();
  Cursor cursor;
  for (bool healthy = true; healthy;) {
    const std::uint32_t ticket = in_one_lane(worker, [&] {
      return RankAtomic<std::uint32_t>(context.state().tickets).fetch_add(1, kRelaxed);
    });
    const Item item = cursor.seek(context.schedule, ticket);
    switch (item.role) {
      case Role::kOwn:
        healthy = own<kOperation>(worker, context, item.chunk, item.index);
        break;
      case Role::kServe:
        healthy = serve<kOperation>(worker, context, item.chunk, item.index);
        break;
      case Role::kPad:
        if constexpr (kOperation != Operation::kFold) zero_item(worker, context.call, item.index);
        break;
      case Role::kEnd:
        return;
    }
  }
}

/// Run by a team's first worker. True if the ranks agree and the context is ready for `work`.
template <Operation kOperation, Mover W>
FANFOLD_WORK bool open_ring(W& worker, Context& context, const Launch& launch) {
  if (context.ticket == 0) {
    write_headers(worker, context, launch);
    publish_headers(worker, context);
  }
  if (!meet_headers(worker, context)) return false;
  cut_ring<kOperation>(worker, context);
  return true;
}

/// Tells lenders that this rank has stopped reading, and keeps a lender until all its peers have.
template <Mover W>
FANFOLD_WORK bool return_loans(W& worker, Context& context) {
  const Call& call = context.call;
  const auto lends = [&](int peer) {
    return peer == call.rank ? call.lends : context.lent[peer] != nullptr;
  };
  if (!context.uses_ring || first_where(worker, call.num_ranks, lends) < 0) return true;
  publish(worker, call.num_ranks, stamp_of(context.number), [&](int peer) {
    return lends(peer) ? &context.windows[peer]->returned[call.rank] : nullptr;
  });
  return !call.lends || await_peers(worker, context, call.window->returned);
}

/// Run by a team's first worker once the team is idle. False if the team must poison the output.
template <Mover W>
FANFOLD_WORK bool close_call(W& worker, Context& context) {
  if (context.intrudes) return false;
  if (!arrives_last(worker, context.state().teams_done, context.call.num_teams)) return true;
  // A lender that gave up may have reused its input, so even a rank that never waited must look.
  const bool stopped = in_one_lane(worker, [&] { return must_stop<W>(context); });
  const bool succeeded = !stopped && return_loans(worker, context);
  end_call(worker, context);
  return succeeded;
}

template <Operation kOperation, Mover W>
FANFOLD_WORK void finish_call(W& worker, Context& context) {
  worker.finish_moves();
  if (lead(worker, context, [&] { return close_call(worker, context); })) return;
  poison_output<kOperation>(worker, context.call);
  if (context.call.operation == Operation::kPlan && worker.index_in_team() == 0) {
    empty_plan(worker, context.call.plan);
  }
}

/// Run by every worker of every team. `context.call` is already a copy of `launch.call`.
template <Operation kOperation, Mover W>
FANFOLD_WORK void run_exchange(W& worker, Context& context, const Launch& launch) {
  // The second worker looks at the plan while the first joins the call.
  if (worker.index_in_team() == 1 % context.call.team_size && worker.lane() == 0) {
    describe_inputs(context.call);
  }
  const bool is_open = worker.index_in_team() == 0 && begin_call(worker, context);
  if (lead(worker, context,
           [&] { return is_open && open_ring<kOperation>(worker, context, launch); })) {
    work<kOperation>(worker, context);
  }
  finish_call<kOperation>(worker, context);
}

}  // namespace fanfold::protocol
