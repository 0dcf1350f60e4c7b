// A warp as a Mover. Each hand of rows goes by bulk copy if it can, and by vector access if not.
#pragma once

#include "cuda/bulk_mover.cuh"
#include "cuda/vector_mover.cuh"
#include "cuda/warp.cuh"

namespace fanfold::gpu {

/// T is the type that it sums.
template <class T>
class Worker : public Warp {
 public:
  __device__ __forceinline__ Worker(const protocol::Call& call, std::byte* stage, int stage_bytes,
                                    std::uint64_t* barrier)
      : call_(call), bulk_(stage, stage_bytes, barrier) {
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

  __device__ __forceinline__ static void fill(std::byte* to, std::int64_t num_bytes,
                                              std::uint8_t byte) {
    vector::fill(to, num_bytes, byte);
  }

  template <class TermAt>
  __device__ __forceinline__ void fan_out(int count, TermAt term_at, int num_bytes,
                                          protocol::Flow flow) {
    if (num_bytes == 0) return;
    for (int begin = 0; begin < count;) {
      Hand<Term> hand = take_hand(begin, count, term_at);
      begin += hand.size();
      hand.end_run();
      const std::uint32_t bits = address_bits(num_bytes, hand.term.from, hand.term.to);
      if (goes_in_bulk(bits)) {
        if constexpr (kHasBulkCopies) bulk_.fan_out(hand, hand.lanes, num_bytes, policies(flow));
      } else {
        vector::fan_out(hand, num_bytes, bits);
      }
    }
  }

  template <class TermAt>
  __device__ __forceinline__ void fold(int count, TermAt term_at, int num_bytes,
                                       protocol::Flow flow) {
    if (num_bytes == 0) return;
    for (int begin = 0; begin < count;) {
      const Hand<Term> hand = take_hand(begin, count, term_at);
      if (!hand.holds_whole_runs()) {
        begin = vector::fold_long_run<T>(begin, count, term_at, num_bytes);
        continue;
      }
      begin += hand.size();
      const std::uint32_t wanted = hand.lanes & ballot(hand.term.to != nullptr);
      const std::uint32_t lanes = wanted & ballot(hand.term.from != nullptr);
      for (std::uint32_t empty = wanted ^ lanes; empty != 0; empty &= empty - 1) {
        fill(from_lane(hand.term.to, lowest(empty)), num_bytes, 0);
      }
      const std::uint32_t bits = address_bits(num_bytes, hand.term.from, hand.term.to);
      if (goes_in_bulk(bits)) {
        if constexpr (kHasBulkCopies) bulk_.template fold<T>(hand, lanes, num_bytes, policies(flow));
      } else {
        vector::fold<T>(hand, lanes, num_bytes, bits);
      }
    }
  }

  template <class TermAt>
  __device__ __forceinline__ void scale(int count, TermAt term_at, int num_bytes) {
    for (int begin = 0; begin < count;) {
      Hand<ScaledTerm> hand = take_hand(begin, count, term_at);
      begin += hand.size();
      hand.end_run();
      const std::uint32_t bits =
          address_bits(num_bytes, hand.term.from, hand.term.to, hand.term.other);
      float dot = 0;
      if (goes_in_bulk(bits)) {
        if constexpr (kHasBulkCopies) dot = bulk_.template scale<T>(hand, num_bytes, policies(protocol::Flow::kOutOfRing));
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

  __device__ __forceinline__ Policies policies(protocol::Flow flow) const {
    const int bits = call_.experiment >> (flow == protocol::Flow::kIntoRing ? 0 : 4);
    return {cache_policy(static_cast<Keep>(bits & 3)), cache_policy(static_cast<Keep>(bits >> 2 & 3))};
  }

  const protocol::Call& call_;
  BulkMover bulk_;
};

}  // namespace fanfold::gpu
