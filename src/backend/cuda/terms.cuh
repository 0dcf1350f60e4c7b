// A warp holds the terms of a move one per lane. These helpers walk them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backend/cuda/ptx.cuh"
#include "protocol/core/worker.hpp"

namespace fanfold::gpu {

using protocol::ScaledTerm;
using protocol::SparseTerm;
using protocol::Term;

template <class T>
__device__ __forceinline__ T from_lane(T value, int lane) {
  if constexpr (std::is_pointer_v<T>) {
    return reinterpret_cast<T>(
        __shfl_sync(kAllLanes, reinterpret_cast<std::uint64_t>(value), lane));
  } else {
    return static_cast<T>(__shfl_sync(kAllLanes, +value, lane));
  }
}

__device__ __forceinline__ std::uint32_t ballot(bool vote) {
  return __ballot_sync(kAllLanes, vote);
}
__device__ __forceinline__ int lowest(std::uint32_t lanes) { return __ffs(lanes) - 1; }
__device__ __forceinline__ int highest(std::uint32_t lanes) { return 31 - __clz(lanes); }
__device__ __forceinline__ std::uint32_t lanes_through(int lane) {
  return kAllLanes >> (31 - lane);
}

template <class Action>
__device__ __forceinline__ void for_each_lane(std::uint32_t lanes, Action action) {
#pragma unroll 1
  while (lanes != 0) {
    const int lane = highest(lanes);
    lanes ^= 1U << lane;
    action(lane);
  }
}

__device__ __forceinline__ std::uint32_t first_run(std::uint32_t lanes, std::uint32_t lasts) {
  const std::uint32_t ends = lanes & lasts;
  return lanes & (ends ^ (ends - 1));
}

/// Calls `action(the run's lanes, its first lane, its length)` for each run among `lanes`.
template <class Action>
__device__ __forceinline__ void for_each_run(std::uint32_t lanes, std::uint32_t lasts,
                                             Action action) {
#pragma unroll 1
  while (lanes != 0) {
    const std::uint32_t run = first_run(lanes, lasts);
    lanes ^= run;
    action(run, lowest(run), __popc(run));
  }
}

/// Bits that are set in the size or in any lane's addresses. The lowest is the widest safe access.
template <class... Pointers>
__device__ __forceinline__ std::uint32_t address_bits(int num_bytes, Pointers... pointers) {
  const auto mine = static_cast<std::uint32_t>((reinterpret_cast<std::uint64_t>(pointers) | ...));
  return __reduce_or_sync(kAllLanes, mine | num_bytes);
}

/// Up to 32 terms, one in each of `lanes`: whole runs, or the start of a longer run.
template <class T>
struct Hand {
  T term;
  std::uint32_t lanes;
  std::uint32_t lasts;

  [[nodiscard]] __device__ __forceinline__ int size() const { return __popc(lanes); }
  [[nodiscard]] __device__ __forceinline__ bool holds_whole_runs() const {
    return lasts != 0 || lanes == 0;
  }
  [[nodiscard]] __device__ __forceinline__ std::uint32_t lone_lanes() const {
    return lasts & (lasts << 1 | 1);
  }
  /// For a fan-out, whose runs may be cut anywhere at the price of reading the source again.
  __device__ __forceinline__ void end_run() { lasts |= 1U << highest(lanes); }
};

/// Keeps the terms that are present, where they are.
__device__ __forceinline__ Hand<Term> leave_gaps(const Hand<SparseTerm>& hand) {
  const std::uint32_t present = hand.lanes & ballot(hand.term.present);
  const std::uint32_t above = ~(lanes_through(lane_id()) >> 1);
  const std::uint32_t ends = hand.lasts & above;
  const bool is_last = __popc(present & above & (ends ^ (ends - 1))) == 1;
  return {hand.term, present, present & ballot(is_last)};
}

/// Moves the terms to the first lanes.
__device__ __forceinline__ Hand<Term> close_gaps(const Hand<Term>& hand) {
  const int count = hand.size();
  const int source = lane_id() < count ? static_cast<int>(__fns(hand.lanes, 0, lane_id() + 1)) : 0;
  Term term{from_lane(hand.term.from, source), from_lane(hand.term.to, source),
            from_lane(hand.term.weight, source), (hand.lasts >> source & 1) != 0};
  if (lane_id() >= count) term = {};
  return {term, count == 0 ? 0 : lanes_through(count - 1), ballot(term.last)};
}

/// Takes the next hand, and advances `begin` past it. Only sparse terms leave gaps in its lanes.
template <class TermAt>
__device__ __forceinline__ auto take_hand(int& begin, int count, TermAt term_at) {
  using T = decltype(term_at(0));
  Hand<T> hand{};
  if (begin + lane_id() < count) hand.term = term_at(begin + lane_id());
  hand.lasts = ballot(hand.term.last);
  hand.lanes = hand.lasts != 0 ? lanes_through(highest(hand.lasts)) : kAllLanes;
  begin += hand.size();
  if constexpr (std::is_same_v<T, SparseTerm>) {
    return leave_gaps(hand);
  } else {
    return hand;
  }
}

}  // namespace fanfold::gpu
