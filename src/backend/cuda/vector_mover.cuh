// Moves rows with ordinary loads and stores, as wide as their addresses allow.
//
// No pointer here may be both const and __restrict__: that reads through a cache that does not see
// what peers write.
#pragma once

#include "backend/cuda/arithmetic.cuh"
#include "backend/cuda/terms.cuh"

namespace fanfold::gpu::vector {

/// Without bulk copies, these loads alone must cover the latency of a link.
inline constexpr int kDepthFactor = kHasBulkCopies ? 1 : 2;

/// Calls `action` with a value of the widest type that is no narrower than T and suits `bits`.
template <class T, class Action>
__device__ __forceinline__ void with_unit(std::uint32_t bits, Action action) {
  if (bits % 16 == 0) {
    action(uint4{});
  } else if (bits % 8 == 0) {
    action(uint2{});
  } else if (bits % 4 == 0 || sizeof(T) == 4) {
    action(std::uint32_t{});
  } else if (bits % 2 == 0 || sizeof(T) == 2) {
    if constexpr (sizeof(T) <= 2) action(std::uint16_t{});
  } else {
    if constexpr (sizeof(T) == 1) action(std::uint8_t{});
  }
}

/// A lane's units in kDepth consecutive accesses of the warp to a row.
template <class Unit, int kDepth>
struct Span {
  static constexpr int kStep = kWarpLanes * sizeof(Unit);
  static constexpr int kBytes = kDepth * kStep;

  Unit units[kDepth];

  __device__ __forceinline__ static int offset(int at, int i) {
    return at + i * kStep + lane_id() * static_cast<int>(sizeof(Unit));
  }

  /// Units past the end of the row are zero.
  __device__ __forceinline__ static Span load(const std::byte* row, int at, int num_bytes) {
    Span span{};
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (offset(at, i) < num_bytes)
        span.units[i] = *reinterpret_cast<const Unit*>(row + offset(at, i));
    }
    return span;
  }

  __device__ __forceinline__ void store(std::byte* row, int at, int num_bytes) const {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (offset(at, i) < num_bytes) *reinterpret_cast<Unit*>(row + offset(at, i)) = units[i];
    }
  }
};

__device__ __forceinline__ void fill(std::byte* to, std::int64_t num_bytes, std::uint8_t byte) {
  const std::uint32_t word = byte * 0x01010101U;
  const std::int64_t head =
      min(static_cast<std::int64_t>(-reinterpret_cast<std::uint64_t>(to) % 16), num_bytes);
  const std::int64_t tail = head + (num_bytes - head) / 16 * 16;
  if (lane_id() < head) to[lane_id()] = std::byte{byte};
#pragma unroll 4
  for (std::int64_t at = head + lane_id() * 16; at < tail; at += kWarpLanes * 16) {
    store_vector(to + at, {word, word, word, word}, passing_policy());
  }
  if (tail + lane_id() < num_bytes) to[tail + lane_id()] = std::byte{byte};
}

/// Registers hold too few loads in flight to hide the memory's latency, so L2 gets a head start on
/// the run that follows `run` among `lanes`. A dispatch mostly writes, and only loses by it.
__device__ __forceinline__ void prefetch_next_run(const Hand<Term>& hand, std::uint32_t lanes,
                                                  std::uint32_t run, int num_bytes) {
  for_each_lane(first_run(lanes & ~lanes_through(highest(run)), hand.lasts), [&](int lane) {
    const std::byte* from = from_lane(hand.term.from, lane);
#pragma unroll 1
    for (int at = lane_id() * protocol::kLineBytes; at < num_bytes;
         at += kWarpLanes * protocol::kLineBytes) {
      prefetch_line(from + at);
    }
  });
}

template <class Unit>
__device__ __forceinline__ void fan_out_units(const Hand<Term>& hand, std::uint32_t lanes,
                                              int num_bytes, bool prefetches) {
  using Row = Span<Unit, sizeof(Unit) == 16 ? 4 * kDepthFactor : 8>;
  if (num_bytes <= 8 * static_cast<int>(sizeof(Unit))) {
    // Most lanes would idle on a row this narrow, so each lane takes a row.
    for (int at = 0; at < num_bytes && (lanes >> lane_id() & 1) != 0; at += sizeof(Unit)) {
      *reinterpret_cast<Unit*>(hand.term.to + at) =
          *reinterpret_cast<const Unit*>(hand.term.from + at);
    }
    return;
  }
  for_each_run(lanes, hand.lasts, [&](std::uint32_t run, int first, int /*count*/) {
    if (prefetches) prefetch_next_run(hand, lanes, run, num_bytes);
    const std::byte* from = from_lane(hand.term.from, first);
#pragma unroll 1
    for (int at = 0; at < num_bytes; at += Row::kBytes) {
      const Row row = Row::load(from, at, num_bytes);
      for_each_lane(run,
                    [&](int lane) { row.store(from_lane(hand.term.to, lane), at, num_bytes); });
    }
  });
}

/// Sums `count` rows. All lanes call `term_of(j)` together and get the same term.
template <class T, class Unit, class TermOf>
__device__ __forceinline__ void sum_run(int count, TermOf term_of, std::byte* to, int num_bytes) {
  constexpr int kDepth = sizeof(Unit) == 16 ? 2 * kDepthFactor : 4;
  using Row = Span<Unit, kDepth>;
#pragma unroll 1
  for (int at = 0; at < num_bytes; at += Row::kBytes) {
    Floats<T, Unit> sums[kDepth];
#pragma unroll
    for (auto& sum : sums) sum = Floats<T, Unit>::nothing();
    Term term = term_of(0);
    Row row = Row::load(term.from, at, num_bytes);
#pragma unroll 1
    for (int j = 1; j <= count; ++j) {
      const Row current = row;
      const float weight = term.weight;
      const auto load_next = [&] {
        if (j == count) return;
        term = term_of(j);
        row = Row::load(term.from, at, num_bytes);
      };
      // Registers have no room for two of the deeper spans.
      if constexpr (kDepthFactor == 1) load_next();
#pragma unroll
      for (int i = 0; i < kDepth; ++i) sums[i].add(weight, current.units[i]);
      if constexpr (kDepthFactor > 1) load_next();
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) row.units[i] = sums[i].narrow();
    row.store(to, at, num_bytes);
  }
}

template <class T, class Unit>
__device__ __forceinline__ float scale_units(const Hand<ScaledTerm>& hand, int num_bytes) {
  constexpr int kDepth = 2;
  using Row = Span<Unit, kDepth>;
  float mine = 0;
  for_each_run(hand.lanes, hand.lasts, [&](std::uint32_t run, int first, int /*count*/) {
#pragma unroll 1
    for (int at = 0; at < num_bytes; at += Row::kBytes) {
      const Row source = Row::load(from_lane(hand.term.from, first), at, num_bytes);
      for_each_lane(run, [&](int lane) {
        Row row = Row::load(from_lane(hand.term.other, lane), at, num_bytes);
        const float weight = from_lane(hand.term.weight, lane);
        float dot = 0;
#pragma unroll
        for (int i = 0; i < kDepth; ++i) {
          const auto floats = Floats<T, Unit>::widen(source.units[i]);
          dot = floats.dot(row.units[i], dot);
          row.units[i] = floats.times(weight).narrow();
        }
        row.store(from_lane(hand.term.to, lane), at, num_bytes);
        dot = warp_sum(dot);
        if (lane_id() == lane) mine += dot;
      });
    }
  });
  return mine;
}

// The movers below are calls, so that they take no registers from the bulk mover's loops.
// `bits` are the address bits of the hand.

__device__ __noinline__ inline void fan_out(Hand<Term> hand, int num_bytes, std::uint32_t bits) {
  with_unit<std::byte>(
      bits, [&]<class Unit>(Unit) { fan_out_units<Unit>(hand, hand.lanes, num_bytes, false); });
}

/// Sums the runs in `sums`, and copies the lone rows in `copies`. L2 does not keep a peer's
/// rows, so prefetching them would only take them over the link twice.
template <class T>
__device__ __noinline__ void fold(Hand<Term> hand, std::uint32_t sums, std::uint32_t copies,
                                  int num_bytes, std::uint32_t bits, bool reads_own) {
  with_unit<T>(bits, [&]<class Unit>(Unit) {
    for_each_run(sums, hand.lasts, [&](std::uint32_t run, int first, int count) {
      if (reads_own) prefetch_next_run(hand, sums, run, num_bytes);
      const auto term_of = [&](int j) {
        return Term{from_lane(hand.term.from, first + j), nullptr,
                    from_lane(hand.term.weight, first + j)};
      };
      sum_run<T, Unit>(count, term_of, from_lane(hand.term.to, first + count - 1), num_bytes);
    });
    fan_out_units<Unit>(hand, copies, num_bytes, reads_own);
  });
}

/// Sums a run that is longer than a warp, fetching its terms as it goes. Returns its end.
template <class T, class TermAt>
__device__ __noinline__ int fold_long_run(int begin, int count, TermAt term_at, int num_bytes) {
  int end = begin;
  std::uint32_t bits = 0;
  for (bool ended = false; !ended;) {
    int next = end;
    const Hand<Term> hand = take_hand(next, count, term_at);
    ended = hand.holds_whole_runs();
    end = ended ? end + lowest(hand.lasts) + 1 : next;
    bits |= address_bits(num_bytes, hand.term.from, hand.term.to);
  }
  with_unit<T>(bits, [&]<class Unit>(Unit) {
    sum_run<T, Unit>(
        end - begin, [&](int j) { return term_at(begin + j); }, term_at(end - 1).to, num_bytes);
  });
  return end;
}

/// Returns each lane's dot product.
template <class T>
__device__ __noinline__ float scale(Hand<ScaledTerm> hand, int num_bytes, std::uint32_t bits) {
  float dot = 0;
  with_unit<T>(bits, [&]<class Unit>(Unit) { dot = scale_units<T, Unit>(hand, num_bytes); });
  return dot;
}

}  // namespace fanfold::gpu::vector
