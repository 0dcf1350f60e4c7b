// Planning: every team numbers a tile, and the last one to finish counting speaks for the rank.
//
// Owners send each server their counts. The server lays out its rows and replies with the first row
// of each owner in each segment. So a rank's work is O(tokens × top-k + experts) at any rank count,
// and every rank learns of an overflow in the call that causes it.
#pragma once

#include <cstdint>

#include "protocol/handshake.hpp"
#include "protocol/numbering.hpp"

namespace fanfold::protocol {

/// Turns the tiles' counts into their starts, and sends each server the totals.
template <Signaller W>
FANFOLD_WORK void send_counts(W& worker, const Context& context) {
  const Call& call = context.call;
  const PlanView plan = call.plan;
  for_each_in_team(worker, call.team_size, plan.num_segments, [&](int segment) {
    constexpr int kDepth = 8;
    std::int32_t total = 0;
    for (int base = 0; base < plan.num_tiles; base += kDepth) {
      std::array<std::int32_t, kDepth> counts;
      FANFOLD_UNROLL
      for (int i = 0; i < kDepth; ++i) {
        counts[i] = base + i < plan.num_tiles ? plan.tile_start(base + i, segment) : 0;
      }
      FANFOLD_UNROLL
      for (int i = 0; i < kDepth; ++i) {
        if (base + i < plan.num_tiles) plan.tile_start(base + i, segment) = total;
        total += counts[i];
      }
    }
    Window& server = *context.windows[segment / plan.local_segments];
    server.counts[segment % plan.local_segments * call.num_ranks + call.rank] = total;
  });
}

/// Adds to the header what the teams found in the routing. Runs in one lane.
FANFOLD_WORK void describe_routing(Context& context) {
  Call& call = context.call;
  State& state = context.state();
  if (call.plan.from_map) {
    call.header.top_k = RankAtomic<std::int32_t>(state.top_k).exchange(0, kRelaxed);
  }
  if (const std::uint64_t word = RankAtomic<std::uint64_t>(state.bad_choice).load(kRelaxed)) {
    const auto index = static_cast<std::int64_t>(~word);
    call.header.bad_token = static_cast<std::int32_t>(index / call.plan.num_columns);
    call.header.bad_count = call.plan.from_map;
    call.header.bad_value = call.plan.from_map ? 0 : id_at(call, index);
  }
}

/// Places the local segments one after another, and replaces each owner's count by its first row.
/// Rows at or past the capacity do not exist, so every figure that is kept fits 32 bits.
template <Signaller W>
FANFOLD_WORK Reply lay_out_segments(W& worker, const Context& context, std::int32_t* counts) {
  const Call& call = context.call;
  const PlanView& plan = call.plan;
  const std::int64_t capacity = call.num_rows;
  std::int64_t total = 0;
  std::int64_t dropped = 0;
  for (int base = 0; base < plan.local_segments; base += W::kLanes) {
    const int segment = base + worker.lane();
    const int owners = segment < plan.local_segments ? call.num_ranks : 0;
    std::int32_t* owner_counts = counts + std::int64_t{segment} * owners;
    std::int64_t count = 0;
    for (int owner = 0; owner < owners; ++owner) count += owner_counts[owner];
    const auto padded = round_up<std::int64_t>(count, plan.pad_multiple);
    std::int64_t row = running_sum(worker, padded, total);
    const auto kept = bounded<std::int64_t>(capacity - row, 0, count);
    running_sum(worker, count - kept, dropped);
    if (owners == 0) continue;
    const auto end = static_cast<std::int32_t>(least(row + padded, capacity));
    plan.kept_rows[segment] = kept;
    plan.offsets[segment] = end;
    plan.padding[segment] = {static_cast<std::int32_t>(least(row + count, capacity)), end};
    for (int owner = 0; owner < owners; ++owner) {
      const std::int32_t rows = owner_counts[owner];
      owner_counts[owner] = static_cast<std::int32_t>(least(row, capacity));
      row += rows;
    }
  }
  if (worker.lane() == 0) plan.summary->num_dropped = dropped;
  return {total, call.num_rows, total > capacity && !call.drops};
}

/// Records what all ranks said. False if one of them overflows.
template <Signaller W>
FANFOLD_WORK bool read_replies(W& worker, const Context& context) {
  const Call& call = context.call;
  const PerRank<Reply>& replies = call.window->replies;
  PlanSummary& summary = *call.plan.summary;
  int top_k = 0;
  int max_tokens = 0;
  for (int peer = worker.lane(); peer < call.num_ranks; peer += W::kLanes) {
    top_k = most(top_k, context.headers()[peer].top_k);
    max_tokens = most(max_tokens, context.headers()[peer].num_tokens);
    summary.capacities[peer] = replies[peer].capacity;
  }
  top_k = largest(worker, top_k);
  max_tokens = largest(worker, max_tokens);
  const int full = first_where(worker, call.num_ranks, [&](int r) { return replies[r].overflows; });
  if (worker.lane() == 0) {
    summary.call = context.number;
    summary.top_k = top_k;
    summary.max_tokens = max_tokens;
    if (call.reports_rows) call.status->num_rows = replies[call.rank].rows_needed;
    if (full >= 0) {
      const auto needed = static_cast<std::uint64_t>(replies[full].rows_needed);
      const auto capacity = static_cast<std::uint64_t>(replies[full].capacity);
      fail(context, {FaultKind::kOverflow, full, 0, {needed, capacity}});
    }
  }
  return full < 0;
}

/// Has the team's first worker run `step`, and tells the whole team how it went.
template <Signaller W, class Step>
FANFOLD_WORK bool lead(W& worker, Context& context, Step step) {
  worker.sync_team();
  if (worker.index_in_team() == 0) {
    const bool proceeds = step();
    if (worker.lane() == 0) context.proceeds = proceeds;
  }
  worker.sync_team();
  return context.proceeds;
}

/// The second half of planning, once this rank's counts are on their way.
template <Signaller W>
FANFOLD_WORK bool agree_on_rows(W& worker, Context& context, std::int32_t* scratch) {
  const Call& call = context.call;
  const PlanView& plan = call.plan;
  const auto for_each_segment = [&](auto action) {
    for_each_in_team(worker, call.team_size, plan.num_segments, action);
  };
  if (!lead(worker, context, [&] { return meet_headers(worker, context); })) return false;

  for_each_segment([&](int i) { scratch[i] = call.window->counts[i]; });
  lead(worker, context, [&] {
    const Reply reply = lay_out_segments(worker, context, scratch);
    for (int peer = worker.lane(); peer < call.num_ranks; peer += W::kLanes) {
      context.windows[peer]->replies[call.rank] = reply;
    }
    return true;
  });
  for_each_segment([&](int i) {
    Window& owner = *context.windows[i % call.num_ranks];
    owner.first_rows[call.rank * plan.local_segments + i / call.num_ranks] = scratch[i];
  });

  const bool replied = lead(worker, context, [&] {
    const std::uint64_t stamp = stamp_of(context.number);
    publish(worker, call.num_ranks, stamp,
            [&](int peer) { return &context.windows[peer]->replies_sent[call.rank]; });
    return await(worker, context, call.window->replies_sent.data(), call.num_ranks, stamp);
  });
  if (!replied) return false;
  for_each_segment([&](int i) { plan.first_rows[i] = call.window->first_rows[i]; });
  return worker.index_in_team() != 0 || read_replies(worker, context);
}

/// Leaves a failed plan with no rows, so that whatever reads its offsets stays in bounds.
template <Signaller W>
FANFOLD_WORK void empty_plan(W& worker, const PlanView& plan) {
  worker.sync();
  for (int segment = worker.lane(); segment < plan.local_segments; segment += W::kLanes) {
    plan.kept_rows[segment] = 0;
    plan.offsets[segment] = 0;
  }
  if (worker.lane() == 0) plan.summary->num_dropped = 0;
}

/// Run by a team for each tile. `context.call` is already a copy of `launch.call`, and `scratch`
/// has a word per segment for each worker.
template <Signaller W>
FANFOLD_WORK void run_planning(W& worker, Context& context, const Launch& launch, int tile,
                               std::int32_t* scratch) {
  const bool leads = worker.index_in_team() == 0;
  if (leads) begin_call(worker, context);
  const Stretch stretch = count_tile(worker, context, tile, scratch);
  if (leads) {
    const bool is_last = !context.intrudes &&
                         arrives_last(worker, context.state().teams_done, context.call.num_teams);
    if (worker.lane() == 0) context.is_last = is_last;
  }
  worker.sync_team();

  const bool speaks = context.is_last && context.proceeds;
  if (speaks) {
    if (leads && worker.lane() == 0) describe_routing(context);
    send_counts(worker, context);
    worker.sync_team();
    if (leads) send_headers(worker, context, launch);
  }
  number_tile(worker, context, stretch);
  const bool planned = speaks && agree_on_rows(worker, context, scratch);

  if (!leads) return;
  if (!planned && (context.is_last || context.intrudes)) empty_plan(worker, context.call.plan);
  if (context.is_last) end_call(worker, context);
}

}  // namespace fanfold::protocol
