// What the protocol asks of a back end, and the collective steps built on that.
//
// A worker is a warp or a thread. Its lanes run the same code and meet in every member function.
// The workers that share a Context are a team: a block, or that one thread.
#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "protocol/core/call.hpp"

namespace fanfold::protocol {

/// One row of a move. The terms up to and including a `last` one are a run.
///
/// In a fan-out, a run shares `from`, which is read once. In a fold, a run is summed into its last
/// term's `to`; a run of one may have no `to` (skip it) or no `from` (write zeros).
struct Term {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  float weight = 1;
  bool last = false;
};

/// A term of a fan-out that writes weight × from, and the dot product of `from` and `other`.
struct ScaledTerm : Term {
  const std::byte* other = nullptr;
  float* dot = nullptr;
};

/// A term that may be left out. It still ends its run, which has at most kMaxSparseRun terms.
struct SparseTerm : Term {
  bool present = false;
};

FANFOLD_HD bool is_present(const Term& /*term*/) { return true; }
FANFOLD_HD bool is_present(const SparseTerm& term) { return term.present; }

inline constexpr int kMaxSparseRun = 32;

/// Elements of one token to quantise, from the start of a block.
struct Quantising {
  const std::byte* from;
  std::byte* elements;
  std::byte* scales;
  int count;
  Quantisation format;
  float global_scale;
};

/// Which side of a move is a window, whose rows are soon read again. A fold into one is a server's,
/// so it leaves a run of one unweighted.
enum class Flow : std::uint8_t { kIntoWindow, kOutOfWindow };

/// A worker's own memory while it sorts the choices of a chunk.
struct ListScratch {
  std::array<std::int32_t, kMaxTopK> rows;
  std::array<std::int32_t, kMaxLists> cursors;
  std::array<std::uint8_t, kMaxTopK> lists;
};

/// Lanes, time and signals.
///
/// Ordering: whoever sees a stamp with `W::acquire` and then calls `acquired` may touch all that
/// the sender's worker had finished with when it called `release`, just before `W::signal`. A
/// worker has finished with what its moves read as soon as they return, and with what they wrote
/// after `finish_moves`.
template <class W>
concept Signaller = requires(W worker, Signal& signal, Status& status, std::uint64_t stamp) {
  { W::kLanes } -> std::convertible_to<int>;
  { worker.lane() } -> std::same_as<int>;
  { worker.index_in_team() } -> std::same_as<int>;
  worker.sync();
  worker.sync_team();
  { worker.ballot(true) } -> std::same_as<std::uint32_t>;
  { worker.match(0) } -> std::same_as<std::uint32_t>;
  { worker.from_lane(stamp, 0) } -> std::same_as<std::uint64_t>;
  worker.release();
  /// Enough when the waiter is another team of the same rank.
  worker.release_to_rank();
  worker.acquired();
  /// Says that this team no longer waits for a peer.
  worker.let_next_launch_start();
  // These run in one lane.
  W::signal(signal, stamp);
  { W::acquire(signal) } -> std::same_as<std::uint64_t>;
  /// Returns after a short while, or sooner once the signal has the stamp.
  W::pause(signal, stamp, status);
  { W::now_ns() } -> std::same_as<std::uint64_t>;
};

/// A Signaller that moves rows. A move takes a count and a function from an index to a term.
template <class W>
concept Mover =
    Signaller<W> && requires(W worker, Term (*terms)(int), ScaledTerm (*scaled)(int), std::byte* to,
                             void (*use)(ListScratch&), void (*use_words)(std::int32_t*)) {
      worker.fan_out(0, terms, 0, Flow::kIntoWindow);
      worker.fold(0, terms, 0, Flow::kIntoWindow);
      worker.scale(0, scaled, 0);
      worker.fill(to, std::int64_t{0}, std::uint8_t{0});
      worker.quantise(Quantising{});
      worker.finish_moves();
      worker.with_scratch(use);
      /// PlanView::scratch_words for the team. All of them call it together.
      worker.with_team_scratch(use_words);
    };

template <class W>
FANFOLD_WORK std::uint32_t lanes_below(const W& worker) {
  return (1U << worker.lane()) - 1;
}

/// Runs `action` in one lane and gives every lane its result.
template <class W, class Action>
FANFOLD_WORK auto in_one_lane(W& worker, Action action) {
  worker.sync();
  decltype(action()) result{};
  if (worker.lane() == 0) result = action();
  worker.sync();
  return worker.from_lane(result, 0);
}

/// Spreads the indices below `count` over the lanes of one worker.
template <class W, class Action>
FANFOLD_WORK void for_each_in_worker(W& worker, int count, Action action) {
  FANFOLD_ROLLED
  for (int i = worker.lane(); i < count; i += W::kLanes) action(i);
}

/// Spreads the indices below `count` over all lanes of a team.
template <class W, class Action>
FANFOLD_WORK void for_each_in_team(W& worker, int team_size, int count, Action action) {
  const int first = worker.index_in_team() * W::kLanes + worker.lane();
  FANFOLD_ROLLED
  for (int i = first; i < count; i += team_size * W::kLanes) action(i);
}

/// Spreads the indices below `count` over all lanes of all teams.
template <class W, class Action>
FANFOLD_WORK void for_each_in_launch(W& worker, const Call& call, int team, int count,
                                     Action action) {
  const int each = ceil_div(count, call.num_teams);
  const auto first = static_cast<int>(least<std::int64_t>(std::int64_t{team} * each, count));
  for_each_in_team(worker, call.team_size, least(each, count - first),
                   [&](int i) { action(first + i); });
}

/// Has the team's first worker run `step`, and tells the whole team how it went.
template <class W, class Step>
FANFOLD_WORK bool lead(W& worker, Context& context, Step step) {
  worker.sync_team();
  if (worker.index_in_team() == 0) {
    const bool proceeds = step();
    worker.sync();
    if (worker.lane() == 0) context.proceeds = proceeds;
  }
  worker.sync_team();
  return context.proceeds;
}

/// The lowest index below `count` for which `test` holds, or -1.
template <class W, class Test>
FANFOLD_WORK int first_where(W& worker, int count, Test test) {
  for (int base = 0; base < count; base += W::kLanes) {
    const int index = base + worker.lane();
    const std::uint32_t found = worker.ballot(index < count && test(index));
    if (found != 0) return base + stdlib::countr_zero(found);
  }
  return -1;
}

template <class W, class T>
FANFOLD_WORK T largest(W& worker, T value) {
  for (int step = 1; step < W::kLanes; step *= 2) {
    value = most(value, worker.from_lane(value, worker.lane() ^ step));
  }
  return value;
}

/// The sum over the lanes below, on top of `total`, which advances past all lanes.
template <class W, class T>
FANFOLD_WORK T running_sum(W& worker, T value, T& total) {
  T sum = value;
  for (int step = 1; step < W::kLanes; step *= 2) {
    const T lower = worker.from_lane(sum, most(worker.lane() - step, 0));
    if (worker.lane() >= step) sum += lower;
  }
  const T before = total + sum - value;
  total += worker.from_lane(sum, W::kLanes - 1);
  return before;
}

/// Hands each lane the next number of `cursors[key]`, in lane order. A negative key takes none.
template <class W>
FANFOLD_WORK int take_number(W& worker, std::int32_t* cursors, int key) {
  const std::uint32_t same = worker.match(key);
  const int number = key < 0 ? 0 : cursors[key] + stdlib::popcount(same & lanes_below(worker));
  worker.sync();
  if (key >= 0 && same >> worker.lane() == 1) cursors[key] = number + 1;
  worker.sync();
  return number;
}

/// Calls `use(i, load(i))` for every i below `count` that falls to this lane, with several loads in
/// flight. All lanes call `use` equally often; those past the end get a stray index's result.
template <class W, class Load, class Use>
FANFOLD_WORK void for_each_loaded(W& worker, int count, Load load, Use use) {
  constexpr int kDepth = W::kLanes > 1 ? 4 : 1;
  for (int base = 0; base < count; base += kDepth * W::kLanes) {
    std::array<std::decay_t<decltype(load(0))>, kDepth> loaded;
    FANFOLD_UNROLL
    for (int step = 0; step < kDepth; ++step) {
      loaded[step] = load(least(base + step * W::kLanes + worker.lane(), count - 1));
    }
    // The results queue up for one copy of `use`.
    FANFOLD_ROLLED
    for (int first = base; first < least(base + kDepth * W::kLanes, count); first += W::kLanes) {
      use(first + worker.lane(), loaded[0]);
      FANFOLD_UNROLL
      for (int step = 1; step < kDepth; ++step) loaded[step - 1] = loaded[step];
    }
  }
}

}  // namespace fanfold::protocol
