// A warp as a Mover. Each hand of rows goes by bulk copy if it can, and by vector access if not.
#pragma once

#include "backend/cuda/bulk_mover.cuh"
#include "backend/cuda/quantiser.cuh"
#include "backend/cuda/vector_mover.cuh"
#include "backend/cuda/warp.cuh"

namespace fanfold::gpu {

extern __shared__ __align__(128) std::byte dynamic_shared[];

/// T is the type that it sums. Its stage is its share of the block's dynamic shared memory.
template <class T>
class Worker : public Warp {
 public:
  __device__ __forceinline__ Worker(const protocol::Call& call, std::uint64_t* barriers)
      : call_(call),
        bulk_(dynamic_shared + index_in_team() * call.stage_bytes, call.stage_bytes,
              barriers + index_in_team()) {
    if constexpr (kHasBulkCopies) bulk_.start();
  }

  __device__ __forceinline__ static void finish_moves() {
    if constexpr (kHasBulkCopies) BulkMover::finish_stores();
  }

  /// The stage doubles as scratch.
  template <class Action>
  __device__ __forceinline__ void with_scratch(Action action) {
    if constexpr (kHasBulkCopies) BulkMover::free_stage();
    action(*reinterpret_cast<protocol::ListScratch*>(bulk_.stage()));
    if constexpr (kHasBulkCopies) BulkMover::hand_back();
  }

  template <class Action>
  __device__ __forceinline__ static void with_team_scratch(Action action) {
    if constexpr (kHasBulkCopies) BulkMover::free_stage();
    sync_team();
    action(reinterpret_cast<std::int32_t*>(dynamic_shared));
    if constexpr (kHasBulkCopies) BulkMover::hand_back();
    sync_team();
  }

  __device__ __forceinline__ static void fill(std::byte* to, std::int64_t num_bytes,
                                              std::uint8_t byte) {
    vector::fill(to, num_bytes, byte);
  }

  /// A load queues behind the SM's stores, so it pays to fetch as much as the stage holds.
  __device__ __forceinline__ void quantise(const protocol::Quantising& row) {
    if (!goes_in_bulk(0)) return gpu::quantise(row);
    if constexpr (kHasBulkCopies) {
      const protocol::NarrowFormat format = protocol::describe(row.format);
      bulk_.for_each_piece(row.from, row.count * 2, [&](int at, int size) {
        gpu::quantise({bulk_.stage(), row.elements + at / 2 / format.elements_per_byte,
                       row.scales + format.scales_bytes(at / 2), size / 2, row.format,
                       row.global_scale});
      });
    }
  }

  template <class TermAt>
  __device__ __forceinline__ void fan_out(int count, TermAt term_at, int num_bytes,
                                          protocol::Flow flow) {
    for (int begin = 0; begin < count && num_bytes > 0;) {
      Hand<Term> hand = take_hand(begin, count, term_at);
      if (hand.lanes == 0) continue;
      hand.end_run();
      const std::uint32_t bits = address_bits(num_bytes, hand.term.from, hand.term.to);
      if (goes_in_bulk(bits)) {
        if constexpr (kHasBulkCopies) bulk_.fan_out(hand, hand.lanes, num_bytes, policy(flow));
      } else {
        vector::fan_out(hand, num_bytes, bits);
      }
    }
  }

  template <class TermAt>
  __device__ __forceinline__ void fold(int count, TermAt term_at, int num_bytes,
                                       protocol::Flow flow) {
    for (int begin = 0; begin < count && num_bytes > 0;) {
      Hand<Term> hand = take_hand(begin, count, term_at);
      if constexpr (std::is_same_v<decltype(term_at(0)), Term>) {
        if (!hand.holds_whole_runs()) {
          begin = vector::fold_long_run<T>(begin - kLanes, count, term_at, num_bytes);
          continue;
        }
      } else {
        hand = close_gaps(hand);
      }
      if (flow == protocol::Flow::kIntoWindow && (hand.lone_lanes() >> lane() & 1) != 0) {
        hand.term.weight = 1;
      }
      const std::uint32_t wanted = hand.lanes & ballot(hand.term.to != nullptr);
      const std::uint32_t lanes = wanted & ballot(hand.term.from != nullptr);
      for_each_lane(wanted ^ lanes,
                    [&](int empty) { fill(from_lane(hand.term.to, empty), num_bytes, 0); });
      const std::uint32_t bits = address_bits(num_bytes, hand.term.from, hand.term.to);
      // Copying a lone row is quicker than summing it, and keeps the payload of a NaN.
      const std::uint32_t copies = lanes & hand.lone_lanes() & ballot(hand.term.weight == 1.0F);
      if (goes_in_bulk(bits)) {
        if constexpr (kHasBulkCopies) {
          if (lanes != copies) bulk_.template sum<T>(hand, lanes ^ copies, num_bytes, policy(flow));
          if (copies != 0) bulk_.fan_out(hand, copies, num_bytes, policy(flow));
        }
      } else {
        vector::fold<T>(hand, lanes ^ copies, copies, num_bytes, bits,
                        flow == protocol::Flow::kIntoWindow);
      }
    }
  }

  template <class TermAt>
  __device__ __forceinline__ void scale(int count, TermAt term_at, int num_bytes) {
    for (int begin = 0; begin < count;) {
      Hand<ScaledTerm> hand = take_hand(begin, count, term_at);
      hand.end_run();
      const std::uint32_t bits =
          address_bits(num_bytes, hand.term.from, hand.term.to, hand.term.other);
      float dot = 0;
      if (goes_in_bulk(bits)) {
        if constexpr (kHasBulkCopies)
          dot = bulk_.template scale<T>(hand, num_bytes, passing_policy());
      } else {
        dot = vector::scale<T>(hand, num_bytes, bits);
      }
      if (lane() < hand.size()) *hand.term.dot = dot;
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ bool goes_in_bulk(std::uint32_t bits) const {
    return kHasBulkCopies && call_.bulk_copies && bits % 16 == 0;
  }

  __device__ __forceinline__ static std::uint64_t policy(protocol::Flow flow) {
    return flow == protocol::Flow::kIntoWindow ? lasting_policy() : passing_policy();
  }

  const protocol::Call& call_;
  BulkMover bulk_;
};

}  // namespace fanfold::gpu
