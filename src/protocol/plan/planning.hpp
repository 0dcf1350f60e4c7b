// Planning: every team numbers a tile, and the last one to finish counting speaks for the rank.
//
// Owners send each server their counts. The server lays out its rows and replies with the first row
// of each owner in each segment. So a rank's work is O(tokens × top-k + experts) at any rank count,
// and every rank learns of an overflow in the call that causes it.
#pragma once

#include <cstdint>

#include "protocol/core/handshake.hpp"
#include "protocol/plan/numbering.hpp"

namespace fanfold::protocol {

FANFOLD_WORK void send_count(const Context& context, int segment, std::int32_t count) {
  const Call& call = context.call;
  Window& server = *context.windows[small_div(segment, call.plan.local_segments)];
  server.counts[small_mod(segment, call.plan.local_segments) * call.num_ranks + call.rank] = count;
}

/// Calls `use(owner, count_from(owner))` in order, with several loads in flight.
template <class CountFrom, class Use>
FANFOLD_WORK void for_each_count(int owners, CountFrom count_from, Use use) {
  constexpr int kDepth = 8;
  FANFOLD_ROLLED
  for (int first = 0; first < owners; first += kDepth) {
    std::array<std::int32_t, kDepth> counts;
    FANFOLD_UNROLL
    for (int i = 0; i < kDepth; ++i) counts[i] = first + i < owners ? count_from(first + i) : 0;
    FANFOLD_UNROLL
    for (int i = 0; i < kDepth; ++i) {
      if (first + i < owners) use(first + i, counts[i]);
    }
  }
}

/// Places the segments of `server`, whose header is given, and calls `take(local segment, owner,
/// its first row)`. Rows past the capacity do not exist, so every figure that is kept fits 32 bits.
template <Signaller W, class CountOf, class Take>
FANFOLD_WORK Reply lay_out_segments(W& worker, const Context& context, int num_ranks, int server,
                                    const Header& header, CountOf count_of, Take take) {
  // Copies, since the compiler must assume that each store changes the context.
  const PlanView plan = context.call.plan;
  std::int64_t* const tally = context.call.rows_per_expert;
  const std::int64_t capacity = header.capacity;
  const bool drops = header.drops;
  const bool is_strided = plan.layout == Layout::kStrided;
  std::int64_t total = 0;
  std::int64_t widest = 0;
  std::int64_t dropped = 0;
  for (int base = 0; base < plan.local_segments; base += W::kLanes) {
    const int segment = base + worker.lane();
    const int owners = segment < plan.local_segments ? num_ranks : 0;
    const auto count_from = [&](int owner) { return count_of(segment, owner); };
    std::int64_t count = 0;
    for_each_count(owners, count_from, [&](int /*owner*/, std::int32_t each) { count += each; });
    // Most counts are small, and then a 32-bit remainder is far quicker.
    const std::int64_t rest = count >> 32 == 0
                                  ? static_cast<std::uint32_t>(count) % plan.pad_multiple
                                  : count % plan.pad_multiple;
    const std::int64_t padded = rest == 0 ? count : count - rest + plan.pad_multiple;
    std::int64_t row = running_sum(worker, padded, total);
    if (is_strided) row = segment * capacity;
    widest = most(widest, padded);
    const std::int64_t limit = plan.limit(capacity, segment);
    const auto kept = bounded<std::int64_t>(limit - row, 0, count);
    if (drops) running_sum(worker, count - kept, dropped);
    if (owners > 0 && server == plan.rank) {
      const auto end = static_cast<std::int32_t>(least(row + padded, limit));
      plan.kept_rows[segment] = kept;
      if (tally != nullptr) RankAtomic<std::int64_t>(tally[segment]).fetch_add(kept, kRelaxed);
      plan.offsets[segment] = end;
      plan.padding[segment] = {static_cast<std::int32_t>(least(row + count, limit)), end};
    }
    auto next = static_cast<std::uint32_t>(least(row, limit));
    for_each_count(owners, count_from, [&](int owner, std::int32_t each) {
      take(segment, owner, static_cast<std::int32_t>(next));
      next = least(next + each, static_cast<std::uint32_t>(limit));
    });
  }
  if (worker.lane() == 0 && server == plan.rank) {
    plan.summary->num_dropped = dropped;
    plan.summary->has_rows = total > 0 && capacity > 0;
  }
  const std::int64_t needed = is_strided ? largest(worker, widest) : total;
  return {needed, needed > capacity && !drops};
}

FANFOLD_WORK Fault overflow_of(const PlanView& plan, int server, const Header& header,
                               const Reply& reply) {
  return {
      FaultKind::kOverflow,
      server,
      plan.layout == Layout::kStrided ? 1 : 0,
      {static_cast<std::uint64_t>(reply.rows_needed), static_cast<std::uint64_t>(header.capacity)}};
}

FANFOLD_WORK void report_overflow(const Context& context, int server, const Reply& reply) {
  fail(context, overflow_of(context.call.plan, server, context.headers()[server], reply));
}

/// Records in the plan what all ranks said in their headers.
template <Signaller W>
FANFOLD_WORK void summarise(W& worker, const Context& context, bool is_direct) {
  PlanSummary& summary = *context.call.plan.summary;
  int top_k = 0;
  int max_tokens = 0;
  for_each_in_worker(worker, context.call.num_ranks, [&](int peer) {
    const bool masked = context.masked[peer];
    top_k = most(top_k, masked ? 0 : context.headers()[peer].top_k);
    max_tokens = most(max_tokens, context.num_tokens[peer]);
    summary.masked[peer] = masked;
    summary.num_tokens[peer] = context.num_tokens[peer];
    // With no room, every choice of a masked rank counts as dropped.
    context.call.plan.capacities[peer] = masked ? 0 : context.headers()[peer].capacity;
  });
  top_k = largest(worker, top_k);
  max_tokens = largest(worker, max_tokens);
  if (worker.lane() != 0) return;
  summary.call = context.number;
  summary.top_k = top_k;
  summary.max_tokens = max_tokens;
  summary.is_direct = is_direct;
  if (context.call.reports_rows) context.call.status->max_top_k = top_k;
}

/// The rest of planning for the speaking team, once headers have met and its counts are published.
/// `scratch` has a word per segment.
template <Signaller W>
FANFOLD_WORK bool agree_on_rows(W& worker, Context& context, std::int32_t* scratch) {
  const Call& call = context.call;
  const PlanView& plan = call.plan;
  Window& window = *call.window;
  const auto for_each_segment = [&](auto action) {
    for_each_in_team(worker, call.team_size, plan.num_segments, action);
  };
  for_each_segment([&](int i) { scratch[i] = window.counts[i]; });
  if (worker.index_in_team() == call.team_size - 1) summarise(worker, context, false);
  lead(worker, context, [&] {
    const auto word = [&](int segment, int owner) -> auto& {
      return scratch[segment * call.num_ranks + owner];
    };
    const Reply reply = lay_out_segments(
        worker, context, call.num_ranks, call.rank, context.headers()[call.rank], word,
        [&](int segment, int owner, int row) { word(segment, owner) = row; });
    for_each_in_worker(worker, call.num_ranks,
                       [&](int peer) { context.windows[peer]->replies[call.rank] = reply; });
    if (call.reports_rows && worker.lane() == 0) call.status->num_rows = reply.rows_needed;
    return true;
  });
  for_each_segment([&](int i) {
    Window& owner = *context.windows[small_mod(i, call.num_ranks)];
    owner.first_rows[call.rank * plan.local_segments + small_div(i, call.num_ranks)] = scratch[i];
  });

  const bool replied = lead(worker, context, [&] {
    tell_peers(worker, context, [](Window& peer) -> auto& { return peer.replies_sent; });
    return await_peers(worker, context, window.replies_sent);
  });
  if (!replied) return false;
  if (call.num_payloads == 0) worker.let_next_launch_start();
  // The last worker has the fewest rows to copy, so its loads are in flight beside the others'.
  for_each_segment([&](int i) { plan.first_rows[i] = window.first_rows[i]; });
  if (worker.index_in_team() == call.team_size - 1) {
    const int full = first_where(worker, call.num_ranks,
                                 [&](int peer) { return window.replies[peer].overflows; });
    if (worker.lane() == 0) {
      context.has_room = full < 0;
      if (full >= 0) report_overflow(context, full, window.replies[full]);
    }
  }
  worker.sync_team();
  return context.has_room;
}

/// Leaves a failed plan with no rows, so that whatever reads its offsets stays in bounds.
template <Signaller W>
FANFOLD_WORK void empty_plan(W& worker, const PlanView& plan) {
  worker.sync();
  for_each_in_worker(worker, plan.local_segments, [&](int segment) {
    plan.kept_rows[segment] = 0;
    plan.offsets[segment] = 0;
  });
  if (worker.lane() == 0) plan.summary->num_dropped = 0;
}

/// Run by a team once all tiles are counted. Completes the header, and calls `take(segment,
/// count)`.
template <Signaller W, class Take>
FANFOLD_WORK void add_up_tiles(W& worker, Context& context, Take take) {
  const PlanView& plan = context.call.plan;
  // The last worker has the fewest keys to add up.
  if (worker.index_in_team() == context.call.team_size - 1 && worker.lane() == 0) {
    describe_inputs(context.call);
    describe_routing(context);
  }
  for_each_in_team(worker, context.call.team_size, plan.num_keys, [&](int key) {
    constexpr int kDepth = 16;
    plan.share_out(
        key, replace_by_starts<kDepth>(&plan.tile_start(0, key), plan.num_tiles, plan.num_keys),
        take);
  });
  worker.sync_team();
}

/// Run by a team for each tile. `context.call` is already a copy of `launch.call`.
template <Signaller W>
FANFOLD_WORK void run_planning(W& worker, Context& context, const Launch& launch, int tile,
                               std::int32_t* scratch) {
  const Call& call = context.call;
  const PlanView& plan = call.plan;
  const bool leads = worker.index_in_team() == 0;
  const bool is_open = leads && begin_call(worker, context);
  const Stretch stretch = count_tile(worker, context, tile, scratch, [&](int key, int count) {
    plan.tile_start(tile, key) = count;
  });
  if (leads) {
    const bool is_last =
        !context.intrudes && arrives_last(worker, context.state().teams_done, call.num_teams);
    if (worker.lane() == 0) {
      context.is_last = is_last;
      context.is_open = is_open;
      context.ticket = 0;
    }
  }
  worker.sync_team();

  const bool speaks = context.is_last && context.is_open;
  if (speaks) {
    add_up_tiles(worker, context,
                 [&](int segment, int count) { send_count(context, segment, count); });
    if (leads) {
      write_headers(worker, context, launch);
      publish_headers(worker, context);
      for_each_in_worker(worker, call.num_ranks, [&](int peer) {
        W::signal(context.windows[peer]->counts_sent[call.rank], stamp_of(context.number));
      });
    }
  }
  number_tile(worker, context, stretch, [](int /*token*/, int /*k*/, std::uint32_t /*packed*/) {});
  if (speaks && leads) {
    const bool met = meet_headers(worker, context) &&
                     (context.same_path || await_peers(worker, context, call.window->counts_sent));
    if (worker.lane() == 0) context.proceeds = met;
  }
  worker.sync_team();
  const bool planned = speaks && context.proceeds && agree_on_rows(worker, context, scratch);

  if (!leads) return;
  if (!planned && (context.is_last || context.intrudes)) empty_plan(worker, plan);
  if (context.is_last) end_call(worker, context);
}

}  // namespace fanfold::protocol
