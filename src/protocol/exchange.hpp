// A call that moves rows, from its first worker to its last.
#pragma once

#include <cstdint>

#include "protocol/handshake.hpp"
#include "protocol/owner.hpp"
#include "protocol/server.hpp"

namespace fanfold::protocol {

/// Run by a team's first worker. True if the ranks agree and the context is ready.
template <Operation kOperation, Mover W>
FANFOLD_WORK bool open_exchange(W& worker, Context& context, const Launch& launch) {
  Call& call = context.call;
  const PlanSummary& summary = *call.plan.summary;
  const std::uint64_t planned_in = summary.call;
  const Shape shape{call.num_ranks, summary.max_tokens, summary.top_k, call.ring_pitch,
                    kOperation == Operation::kFold};
  const bool is_first = begin_call(worker, context);
  if (!context.proceeds) return false;
  if (worker.lane() == 0) {
    call.header.shared[kPlanField] = planned_in;
    // A capacity hides from the host that a rank has no rows, and so no values to send.
    if (kOperation == Operation::kFold && call.header.lacks_values) {
      call.header.lacks_values = call.plan.padding[call.plan.local_segments - 1].end != 0;
    }
  }
  worker.sync();
  if (is_first) send_headers(worker, context, launch);

  const Geometry geometry = cut(shape, call.cutting, call.ring_bytes);
  if (worker.lane() == 0) {
    const bool folds = kOperation == Operation::kFold;
    context.geometry = geometry;
    context.schedule = {
        .own_chunks = ceil_div(call.plan.num_tokens, geometry.chunk_tokens),
        .max_chunks = ceil_div(shape.max_tokens, geometry.chunk_tokens),
        .num_slots = geometry.num_slots,
        .lag = geometry.lag,
        .own_items = 1 + geometry.parts,
        .serve_items = call.num_ranks * geometry.shares,
        .pad_items = folds ? 0 : call.plan.local_segments * pad_items_per_segment(call.plan),
        .drains = kOperation != Operation::kFanOut};
  }
  if (!meet_headers(worker, context)) return false;
  for (int peer = worker.lane(); peer < call.num_ranks; peer += W::kLanes) {
    const Header& header = context.headers()[peer];
    context.num_chunks[peer] = ceil_div(header.num_tokens, geometry.chunk_tokens);
    context.lent[peer] = peer == call.rank ? call.payloads[0].from : header.lent;
  }
  return true;
}

template <Operation kOperation, Mover W>
FANFOLD_WORK void work(W& worker, const Context& context) {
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
        if constexpr (kOperation != Operation::kFold) zero_padding(worker, context, item.index);
        break;
      case Role::kEnd:
        return;
    }
  }
}

/// Tells lenders that this rank has stopped reading, and keeps a lender until all its peers have.
template <Mover W>
FANFOLD_WORK bool return_loans(W& worker, const Context& context) {
  const Call& call = context.call;
  const std::uint64_t stamp = stamp_of(context.number);
  const auto lends = [&](int peer) {
    return peer == call.rank ? call.lends : context.lent[peer] != nullptr;
  };
  if (first_where(worker, call.num_ranks, lends) < 0) return true;
  publish(worker, call.num_ranks, stamp, [&](int peer) {
    return lends(peer) ? &context.windows[peer]->returned[call.rank] : nullptr;
  });
  return !call.lends ||
         await(worker, context, call.window->returned.data(), call.num_ranks, stamp);
}

/// Run by a team's first worker once the team is idle. True if the team must poison the output.
template <Mover W>
FANFOLD_WORK bool close_exchange(W& worker, const Context& context) {
  if (context.intrudes) return true;
  if (!arrives_last(worker, context.state().teams_done, context.call.num_teams)) return false;
  // A lender that gave up may have reused its input, so even a rank that never waited must look.
  const bool stopped = in_one_lane(worker, [&] { return must_stop<W>(context); });
  const bool failed = stopped || !return_loans(worker, context);
  end_call(worker, context);
  return failed;
}

/// Bytes of all ones are NaN in every float type that has one, so no failure passes for a result.
template <Operation kOperation, Mover W>
FANFOLD_WORK void poison_output(W& worker, const Call& call) {
  constexpr std::uint8_t kNan = 0xFF;
  const std::int64_t rows = kOperation == Operation::kFold ? call.plan.num_tokens : call.num_rows;
  const auto each = ceil_div<std::int64_t>(rows, call.team_size);
  const std::int64_t first = each * worker.index_in_team();
  fill_output(worker, call, first, least(each, rows - first), kNan);
  if (call.returned_values != nullptr && worker.index_in_team() == 0) {
    worker.fill(reinterpret_cast<std::byte*>(call.returned_values),
                std::int64_t{call.plan.num_tokens} * call.plan.num_columns * 4, kNan);
  }
}

/// Run by every worker of every team. `context.call` is already a copy of `launch.call`.
template <Operation kOperation, Mover W>
FANFOLD_WORK void run_exchange(W& worker, Context& context, const Launch& launch) {
  const bool leads = worker.index_in_team() == 0;
  if (leads) {
    const bool proceeds = open_exchange<kOperation>(worker, context, launch);
    worker.sync();
    if (worker.lane() == 0) context.proceeds = proceeds;
  }
  worker.sync_team();
  worker.acquired();

  if (context.proceeds) work<kOperation>(worker, context);
  worker.finish_moves();
  worker.sync_team();

  if (leads) {
    const bool poisons = close_exchange(worker, context);
    if (worker.lane() == 0) context.poisons = poisons;
  }
  worker.sync_team();
  if (context.poisons) poison_output<kOperation>(worker, context.call);
}

}  // namespace fanfold::protocol
