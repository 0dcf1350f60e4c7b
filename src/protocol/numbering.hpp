// The first half of planning: a team checks the choices of one tile and numbers each within its
// key, in the order of tokens and then choices.
#pragma once

#include <cstdint>

#include "protocol/worker.hpp"

namespace fanfold::protocol {

/// The tokens of a tile that fall to one worker, and that worker's counter for each key.
struct Stretch {
  int first_token;
  int num_tokens;
  int top_k;
  std::int32_t* counters;
};

/// Replaces `count` counts, `pitch` apart, by their running sum, kDepth loads at a time.
/// Returns the total.
template <int kDepth>
FANFOLD_WORK std::int32_t replace_by_starts(std::int32_t* counts, int count, std::int64_t pitch) {
  std::int32_t total = 0;
  for (int base = 0; base < count; base += kDepth) {
    std::array<std::int32_t, kDepth> loaded;
    FANFOLD_UNROLL
    for (int i = 0; i < kDepth; ++i) loaded[i] = base + i < count ? counts[(base + i) * pitch] : 0;
    FANFOLD_UNROLL
    for (int i = 0; i < kDepth; ++i) {
      if (base + i < count) counts[(base + i) * pitch] = total;
      total += loaded[i];
    }
  }
  return total;
}

FANFOLD_WORK std::int64_t id_at(const Call& call, std::int64_t index) {
  if (call.routing_kind == RoutingKind::kInt64Ids) {
    return static_cast<const std::int64_t*>(call.routing)[index];
  }
  return static_cast<const std::int32_t*>(call.routing)[index];
}

FANFOLD_WORK void note_bad_choice(const Context& context, std::int64_t index) {
  const RankAtomic<std::uint64_t> first(context.state().bad_choice);
  const auto word = ~static_cast<std::uint64_t>(index);
  std::uint64_t seen = first.load(kRelaxed);
  while (seen < word && !first.compare_exchange_weak(seen, word, kRelaxed)) {
  }
}

FANFOLD_WORK void note_top_k(const Context& context, std::int32_t top_k) {
  const RankAtomic<std::int32_t> widest(context.state().top_k);
  std::int32_t seen = widest.load(kRelaxed);
  while (seen < top_k && !widest.compare_exchange_weak(seen, top_k, kRelaxed)) {
  }
}

/// Lists the keys that each token chose in the plan's own choices. Returns the longest list.
template <Signaller W>
FANFOLD_WORK int compact_map(W& worker, const Context& context, const Stretch& stretch) {
  const PlanView plan = context.call.plan;
  const int span = context.call.num_experts / plan.num_keys;
  int longest = 0;
  for (int token = stretch.first_token; token < stretch.first_token + stretch.num_tokens; ++token) {
    const std::int64_t first = std::int64_t{token} * plan.num_columns;
    const auto* chosen = static_cast<const std::uint8_t*>(context.call.routing) + first;
    int count = 0;
    for_each_loaded(
        worker, plan.num_keys,
        [&](int key) {
          std::uint8_t any = chosen[std::int64_t{key} * span];
          for (int i = 1; i < span; ++i) any |= chosen[key * span + i];
          return any;
        },
        [&](int key, std::uint8_t any) {
          const bool listed = key < plan.num_keys && any != 0;
          const std::uint32_t lanes = worker.ballot(listed);
          const int k = count + stdlib::popcount(lanes & lanes_below(worker));
          if (listed && k < plan.stride) plan.choice(token, k) = key;
          count += stdlib::popcount(lanes);
        });
    for (int k = count + worker.lane(); k < plan.stride; k += W::kLanes) {
      plan.choice(token, k) = kNoChoice;
    }
    if (count > plan.stride && worker.lane() == 0) note_bad_choice(context, first);
    longest = most(longest, least(count, plan.stride));
  }
  worker.sync();
  return longest;
}

/// Calls `use(token, k, key)` in all lanes, a step of choices at a time. The key is -1 for
/// a choice that gives no row, and the token is -1 in lanes past the end.
template <Signaller W, class Use>
FANFOLD_WORK void for_each_choice(W& worker, const Context& context, const Stretch& stretch,
                                  Use use) {
  const Call& call = context.call;
  const int count = stretch.num_tokens * stretch.top_k;
  const std::int64_t first = std::int64_t{stretch.first_token} * stretch.top_k;
  const int span = call.num_experts / call.plan.num_keys;
  const auto load = [&](int i) -> std::int64_t {
    if (!call.plan.from_map) return id_at(call, first + i);
    return static_cast<std::int32_t>(
        call.plan.choice(stretch.first_token + i / stretch.top_k, i % stretch.top_k));
  };
  const bool merges = !call.plan.from_map && call.plan.layout == Layout::kByToken;
  for_each_loaded(worker, count, load, [&](int i, std::int64_t id) {
    const int k = i % stretch.top_k;
    const bool valid = id >= -1 && id < call.num_experts;
    if (i < count && !valid) note_bad_choice(context, first + i);
    int key = i < count && valid ? static_cast<int>(id) : -1;
    if (merges && key >= 0) {
      // By token, only the last choice of each rank gives a row.
      const std::int64_t low = key - key % span;
      key /= span;
      for (int later = 1; later < stretch.top_k - k; ++later) {
        const std::int64_t other = id_at(call, first + i + later);
        if (other >= low && other < low + span) key = -1;
      }
    }
    use(i < count ? stretch.first_token + i / stretch.top_k : -1, k, key);
  });
}

/// Calls `take(key, count)` once per key, and readies `number_tile`. `scratch` holds a counter per
/// key for each worker of the team.
template <Signaller W, class Take>
FANFOLD_WORK Stretch count_tile(W& worker, const Context& context, int tile, std::int32_t* scratch,
                                Take take) {
  const PlanView& plan = context.call.plan;
  const int team_size = context.call.team_size;
  const int first = tile << plan.tile_shift;
  const int tokens = least(plan.num_tokens - first, 1 << plan.tile_shift);
  // The first worker comes last, and gets nothing if it can be spared: it has the signals to see
  // to.
  const int turn = team_size - 1 - worker.index_in_team();
  const int step = most(W::kLanes / most(plan.stride, 1), 1);
  const int each = most(round_up(ceil_div(tokens, most(team_size - 1, 1)), step), step);
  const int skipped = least(turn * each, tokens);
  Stretch stretch{first + skipped, least(each, tokens - skipped), plan.stride,
                  scratch + std::int64_t{turn} * plan.num_keys};

  if (stretch.num_tokens > 0) {
    for (int i = worker.lane(); i < plan.num_keys; i += W::kLanes) stretch.counters[i] = 0;
    worker.sync();
    if (plan.from_map) {
      stretch.top_k = compact_map(worker, context, stretch);
      if (worker.lane() == 0) note_top_k(context, stretch.top_k);
    }
    for_each_choice(worker, context, stretch, [&](int /*token*/, int /*k*/, int key) {
      if (key >= 0) TeamAtomic<std::int32_t>(stretch.counters[key]).fetch_add(1, kRelaxed);
    });
  }
  worker.sync_team();

  const int busy = ceil_div(tokens, each);
  for_each_in_team(worker, team_size, plan.num_keys, [&](int key) {
    constexpr int kDepth = 8;
    take(key, replace_by_starts<kDepth>(scratch + key, busy, plan.num_keys));
  });
  worker.sync_team();
  return stretch;
}

/// Records each choice in the plan, and calls `use(token, k, its packed place)`.
template <Signaller W, class Use>
FANFOLD_WORK void number_tile(W& worker, const Context& context, const Stretch& stretch, Use use) {
  for_each_choice(worker, context, stretch, [&](int token, int k, int key) {
    const auto ordinal = static_cast<std::uint32_t>(take_number(worker, stretch.counters, key));
    if (token < 0) return;
    const std::uint32_t packed =
        key < 0 ? kNoChoice : Place{static_cast<std::uint32_t>(key), ordinal}.packed();
    context.call.plan.choice(token, k) = packed;
    use(token, k, packed);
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

}  // namespace fanfold::protocol
