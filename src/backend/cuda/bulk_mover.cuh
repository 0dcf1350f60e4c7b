// Moves rows by bulk asynchronous copy, through one stage of shared memory per warp.
// Addresses and sizes are multiples of 16 bytes. The elected lane issues every copy.
//
// A fold comes close to the SM's instruction rate, so whatever can stay out of the loop over a
// row's pieces does.
#pragma once

#include <cuda/ptx>

#include "backend/cuda/arithmetic.cuh"
#include "backend/cuda/terms.cuh"

namespace fanfold::gpu {

namespace ptx = ::cuda::ptx;

/// What a warp reads from shared memory in one access.
inline constexpr int kStripeBytes = kWarpLanes * sizeof(uint4);

/// A move's `policy` is the cache policy of its stores.
class BulkMover {
 public:
  __device__ __forceinline__ BulkMover(std::byte* stage, int stage_bytes, std::uint64_t* barrier)
      : stage_(stage), barrier_(barrier), stage_bytes_(stage_bytes) {}

  __device__ __forceinline__ void start() {
    if (lane_id() == 0) ptx::mbarrier_init(barrier_, 1);
    hand_back();
  }

  [[nodiscard]] __device__ __forceinline__ std::byte* stage() const { return stage_; }

  /// Returns when earlier stores have read the stage, so that it may be overwritten.
  __device__ __forceinline__ static void free_stage() {
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
    __syncwarp();
  }

  /// Must come between an ordinary access to the stage and the next copy into it.
  __device__ __forceinline__ static void hand_back() {
    ptx::fence_proxy_async(ptx::space_shared);
    __syncwarp();
  }

  /// Returns when this warp's stores are complete, not merely read from the stage.
  __device__ __forceinline__ static void finish_stores() {
    ptx::cp_async_bulk_wait_group(ptx::n32_t<0>{});
  }

  /// Copies the source of each run in `lanes` to all its terms, as many runs at once as fit.
  __device__ __forceinline__ void fan_out(const Hand<Term>& hand, std::uint32_t lanes,
                                          int num_bytes, std::uint64_t policy) {
    const int piece = piece_bytes(num_bytes, 1);
    const int batch_runs = protocol::small_div(stage_bytes_, piece);
    const std::uint32_t sources = lanes & hand.lasts;
    const int run = __popc(sources & lanes_through(lane_id()) >> 1);
    const int batch_of_lane = protocol::small_div(run, batch_runs);
    const int place = protocol::small_mod(run, batch_runs) * piece;
    for (int index = 0; lanes != 0; ++index) {
      const std::uint32_t batch = lanes & ballot(batch_of_lane == index);
      lanes ^= batch;
      const int count = __popc(batch & sources);
#pragma unroll 1
      for (int at = 0; at < num_bytes; at += piece) {
        const int size = min(piece, num_bytes - at);
        free_stage();
        expect(count * size);
        for_each_lane(batch & sources, [&](int lane) {
          load(from_lane(place, lane), from_lane(hand.term.from, lane) + at, size);
        });
        await_loads();
        for_each_lane(batch, [&](int lane) {
          std::byte* to = from_lane(hand.term.to, lane) + at;
          const std::byte* source = stage_ + from_lane(place, lane);
          if (elected()) bulk_store(to, source, size, policy);
        });
        ptx::cp_async_bulk_commit_group();
      }
    }
  }

  /// Brings a row into the stage, in whole stripes but for the last.
  template <class Action>
  __device__ __forceinline__ void for_each_piece(const std::byte* from, int num_bytes,
                                                 Action action) {
    const int piece = stage_bytes_ & -kStripeBytes;
    free_stage();
#pragma unroll 1
    for (int at = 0; at < num_bytes; at += piece) {
      const int size = min(piece, num_bytes - at);
      expect(size);
      load(0, from + at, size);
      await_loads();
      action(at, size);
      hand_back();
    }
  }

  /// Sums the runs in `lanes`.
  template <class T>
  __device__ __forceinline__ void sum(const Hand<Term>& hand, std::uint32_t lanes, int num_bytes,
                                      std::uint64_t policy) {
    const std::uint32_t weighted = ballot(hand.term.weight != 1.0F);
    const int pieces = piece_bytes(num_bytes, lane_id() + 1);
    free_stage();
    for_each_run(lanes, hand.lasts, [&](std::uint32_t run, int first, int count) {
      const int piece = from_lane(pieces, count - 1);
      std::byte* to = from_lane(hand.term.to, first + count - 1);
#pragma unroll 1
      for (int at = 0; at < num_bytes; at += piece) {
        const int size = min(piece, num_bytes - at);
        expect(count * size);
        load_run(hand.term.from + at, first, count, piece, size);
        await_loads();
        const Rows rows{stage_, count, piece, size, to + at, policy};
        if ((run & weighted) != 0) {
          sum_many<T>(rows, [&](int j) { return from_lane(hand.term.weight, first + j); });
        } else if (count == 2) {
          sum_two<T>(rows);
        } else {
          sum_many<T>(rows, [](int /*j*/) { return 1.0F; });
        }
        hand_back();
      }
    });
  }

  /// Returns each lane's dot product.
  template <class T>
  __device__ __forceinline__ float scale(const Hand<ScaledTerm>& hand, int num_bytes,
                                         std::uint64_t policy) {
    const int pieces = piece_bytes(num_bytes, lane_id() + 2);
    float mine = 0;
    free_stage();
    for_each_run(hand.lanes, hand.lasts, [&](std::uint32_t /*run*/, int first, int count) {
      const std::byte* from = from_lane(hand.term.from, first);
      const int piece = from_lane(pieces, count - 1);
      const std::byte* source = stage_ + count * piece;
#pragma unroll 1
      for (int at = 0; at < num_bytes; at += piece) {
        const int size = min(piece, num_bytes - at);
        expect((count + 1) * size);
        load(count * piece, from + at, size);
        load_run(hand.term.other + at, first, count, piece, size);
        await_loads();
#pragma unroll 1
        for (int j = 0; j < count; ++j) {
          const float weight = from_lane(hand.term.weight, first + j);
          std::byte* to = from_lane(hand.term.to, first + j) + at;
          float dot = 0;
#pragma unroll 1
          for (int offset = lane_offset(); offset < size; offset += kStripeBytes) {
            const auto floats = Floats<T, uint4>::widen(unit_at(source + offset));
            dot = floats.dot(unit_at(stage_ + j * piece + offset), dot);
            store_vector(to + offset, floats.times(weight).narrow(), policy);
          }
          dot = warp_sum(dot);
          if (lane_id() == first + j) mine += dot;
        }
        hand_back();
      }
    });
    return mine;
  }

 private:
  /// Pieces of rows in the stage, and where their sum goes.
  struct Rows {
    const std::byte* first;
    int count;
    int pitch;
    int size;
    std::byte* to;
    std::uint64_t policy;
  };

  __device__ __forceinline__ static int lane_offset() { return lane_id() * sizeof(uint4); }
  __device__ __forceinline__ static uint4 unit_at(const std::byte* at) {
    return *reinterpret_cast<const uint4*>(at);
  }

  /// Cuts rows into equal pieces, so that a piece of each of `count` rows fits the stage.
  __device__ __forceinline__ int piece_bytes(int num_bytes, int count) const {
    const int room = protocol::small_div(stage_bytes_, count);
    const int grain_bits = room >= kStripeBytes ? 9 : 5;
    static_assert(kStripeBytes == 1 << 9);
    // Any size that fits will do for a row of very many pieces.
    const int last_grain = min((num_bytes - 1) >> grain_bits, protocol::kMaxSmallDividend);
    const int pieces = protocol::small_div(last_grain, room >> grain_bits) + 1;
    return num_bytes <= room ? num_bytes
                             : (protocol::small_div(last_grain, pieces) + 1) << grain_bits;
  }

  __device__ __forceinline__ void expect(int num_bytes) {
    if (elected()) {
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, barrier_,
                                     num_bytes);
    }
  }

  __device__ __forceinline__ void load(int place, const std::byte* from, int size) {
    if (elected()) bulk_load(stage_ + place, from, size, barrier_);
  }

  /// Loads from the addresses that `count` lanes from `first` on hold.
  __device__ __forceinline__ void load_run(const std::byte* from, int first, int count, int pitch,
                                           int size) {
#pragma unroll 1
    for (int lane = first, place = 0; lane < first + count; ++lane, place += pitch) {
      load(place, from_lane(from, lane), size);
    }
  }

  __device__ __forceinline__ void await_loads() {
    while (!ptx::mbarrier_try_wait_parity(barrier_, phase_)) {
    }
    phase_ ^= 1;
  }

  template <class T>
  __device__ __forceinline__ static void sum_two(const Rows& rows) {
    const auto add = [&](int at) {
      return Floats<T, uint4>::add_two(unit_at(rows.first + at),
                                       unit_at(rows.first + rows.pitch + at));
    };
    int at = lane_offset();
#pragma unroll 1
    for (; at + kStripeBytes < rows.size; at += 2 * kStripeBytes) {
      const uint4 low = add(at);
      const uint4 high = add(at + kStripeBytes);
      store_vector(rows.to + at, low, rows.policy);
      store_vector(rows.to + at + kStripeBytes, high, rows.policy);
    }
    if (at < rows.size) store_vector(rows.to + at, add(at), rows.policy);
  }

  template <class T, class WeightOf>
  __device__ __forceinline__ static void sum_many(const Rows& rows, WeightOf weight_of) {
    int at = 0;
#pragma unroll 1
    for (; at + 2 * kStripeBytes <= rows.size; at += 2 * kStripeBytes) {
      sum_stripes<T, 2>(rows, at + lane_offset(), weight_of);
    }
    // All lanes take part, since `weight_of` may shuffle. Those past the end redo the last unit.
#pragma unroll 1
    for (; at < rows.size; at += kStripeBytes) {
      sum_stripes<T, 1>(rows, min(at + lane_offset(), rows.size - 16), weight_of);
    }
  }

  template <class T, int kStripes, class WeightOf>
  __device__ __forceinline__ static void sum_stripes(const Rows& rows, int at, WeightOf weight_of) {
    const std::byte* row = rows.first + at;
    Floats<T, uint4> sums[kStripes];
    const float first_weight = weight_of(0);
#pragma unroll
    for (int i = 0; i < kStripes; ++i) {
      sums[i] = Floats<T, uint4>::widen(unit_at(row + i * kStripeBytes)).times(first_weight);
    }
#pragma unroll 1
    for (int j = 1; j < rows.count; ++j) {
      row += rows.pitch;
      const float weight = weight_of(j);
#pragma unroll
      for (int i = 0; i < kStripes; ++i) sums[i].add(weight, unit_at(row + i * kStripeBytes));
    }
#pragma unroll
    for (int i = 0; i < kStripes; ++i) {
      store_vector(rows.to + at + i * kStripeBytes, sums[i].narrow(), rows.policy);
    }
  }

  std::byte* stage_;
  std::uint64_t* barrier_;
  int stage_bytes_;
  std::uint32_t phase_ = 0;
};

}  // namespace fanfold::gpu
