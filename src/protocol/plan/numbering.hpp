// The first half of planning: a team checks the choices of one tile and numbers each within its
// key, in the order of tokens and then choices.
#pragma once

#include <cstdint>

#include "protocol/core/worker.hpp"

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
  FANFOLD_ROLLED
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

/// The routing's ids from `first` on. A copy, since the compiler must assume that each store
/// changes the context.
class Ids {
 public:
  FANFOLD_WORK Ids(const Call& call, std::int64_t first)
      : are_wide_(call.routing_kind == RoutingKind::kInt64Ids),
        first_(static_cast<const std::int32_t*>(call.routing) + (are_wide_ ? 2 * first : first)) {}

  FANFOLD_WORK std::int64_t operator[](int i) const {
    return are_wide_ ? static_cast<const std::int64_t*>(first_)[i]
                     : static_cast<const std::int32_t*>(first_)[i];
  }

 private:
  bool are_wide_;
  const void* first_;
};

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

/// Counts a choice, and leaves its key in the plan for `number_tile`. A key of -1 gives no row.
FANFOLD_WORK void list_choice(const Stretch& stretch, std::uint32_t& choice, int key) {
  choice = key;
  if (key >= 0) TeamAtomic<std::int32_t>(stretch.counters[key]).fetch_add(1, kRelaxed);
}

/// Returns the longest list of any token.
template <Signaller W>
FANFOLD_WORK int list_map(W& worker, const Context& context, const Stretch& stretch) {
  const PlanView plan = context.call.plan;
  const int span = small_div(context.call.num_experts, plan.num_keys);
  int longest = 0;
  for (int token = stretch.first_token; token < stretch.first_token + stretch.num_tokens; ++token) {
    const std::int64_t first = std::int64_t{token} * plan.num_columns;
    const auto* chosen = static_cast<const std::uint8_t*>(context.call.routing) + first;
    std::uint32_t* choices = &plan.choice(token, 0);
    int count = 0;
    for_each_loaded(
        worker, plan.num_keys,
        [&](int key) {
          std::uint8_t any = chosen[std::int64_t{key} * span];
          FANFOLD_ROLLED
          for (int i = 1; i < span; ++i) any |= chosen[key * span + i];
          return any;
        },
        [&](int key, std::uint8_t any) {
          const bool listed = key < plan.num_keys && any != 0;
          const std::uint32_t lanes = worker.ballot(listed);
          const int k = count + stdlib::popcount(lanes & lanes_below(worker));
          if (listed && k < plan.stride) list_choice(stretch, choices[k], key);
          count += stdlib::popcount(lanes);
        });
    for_each_in_worker(worker, plan.stride - count, [&](int k) { choices[count + k] = kNoChoice; });
    if (count > plan.stride && worker.lane() == 0) note_bad_choice(context, first);
    longest = most(longest, least(count, plan.stride));
  }
  return longest;
}

template <Signaller W>
FANFOLD_WORK void list_ids(W& worker, const Context& context, const Stretch& stretch) {
  const Call& call = context.call;
  const int count = stretch.num_tokens * stretch.top_k;
  const std::int64_t first = std::int64_t{stretch.first_token} * stretch.top_k;
  const Ids ids(call, first);
  std::uint32_t* choices = call.plan.choices + first;
  const int num_experts = call.num_experts;
  const bool merges = call.plan.layout == Layout::kByToken;
  const auto load = [&](int i) { return ids[i]; };
  for_each_loaded(worker, count, load, [&](int i, std::int64_t id) {
    if (i >= count) return;
    const bool valid = id >= -1 && id < num_experts;
    if (!valid) note_bad_choice(context, first + i);
    int key = valid ? static_cast<int>(id) : -1;
    if (merges && key >= 0) {
      // By token, only the last choice of each rank gives a row.
      const int span = small_div(num_experts, call.plan.num_keys);
      key = small_div(key, span);
      const int low = key * span;
      const int end = i + stretch.top_k - small_mod(i, stretch.top_k);
      FANFOLD_ROLLED
      for (int later = i + 1; later < end; ++later) {
        if (const std::int64_t other = ids[later]; other >= low && other < low + span) key = -1;
      }
    }
    list_choice(stretch, choices[i], key);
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
  const int step = most(small_div(W::kLanes, most(plan.stride, 1)), 1);
  const int each = most(small_ceil_div(tokens, most(team_size - 1, 1) * step), 1) * step;
  const int skipped = least(turn * each, tokens);
  Stretch stretch{first + skipped, least(each, tokens - skipped), plan.stride,
                  scratch + std::int64_t{turn} * plan.num_keys};

  if (stretch.num_tokens > 0) {
    for_each_in_worker(worker, plan.num_keys, [&](int key) { stretch.counters[key] = 0; });
    worker.sync();
    if (plan.from_map) {
      stretch.top_k = list_map(worker, context, stretch);
      if (worker.lane() == 0) note_top_k(context, stretch.top_k);
    } else {
      list_ids(worker, context, stretch);
    }
  }
  worker.sync_team();

  const int busy = small_ceil_div(tokens, each);
  for_each_in_team(worker, team_size, plan.num_keys, [&](int key) {
    constexpr int kDepth = 8;
    take(key, replace_by_starts<kDepth>(scratch + key, busy, plan.num_keys));
  });
  worker.sync_team();
  return stretch;
}

/// Turns each choice's key in the plan into its packed place, and calls `use(token, k, that)`.
template <Signaller W, class Use>
FANFOLD_WORK void number_tile(W& worker, const Context& context, const Stretch& stretch, Use use) {
  const PlanView& plan = context.call.plan;
  const int count = stretch.num_tokens * stretch.top_k;
  std::uint32_t* choices = plan.choices + std::int64_t{stretch.first_token} * plan.stride;
  const auto choice = [&, gap = plan.stride - stretch.top_k](int i) -> std::uint32_t& {
    return choices[i + small_div(i, stretch.top_k) * gap];
  };
  for_each_loaded(worker, count, choice, [&](int i, std::uint32_t listed) {
    const int key = i < count ? static_cast<int>(listed) : -1;
    const auto ordinal = static_cast<std::uint32_t>(take_number(worker, stretch.counters, key));
    if (i >= count) return;
    const std::uint32_t packed = key < 0 ? kNoChoice : Place{listed, ordinal}.packed();
    choice(i) = packed;
    use(stretch.first_token + small_div(i, stretch.top_k), small_mod(i, stretch.top_k), packed);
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
    call.header.bad_input = call.plan.from_map ? FaultKind::kTooManyChoices : FaultKind::kBadId;
    call.header.bad_value = call.plan.from_map ? 0 : Ids(call, index)[0];
  }
}

}  // namespace fanfold::protocol
