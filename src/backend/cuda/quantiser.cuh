// Quantises a token with a warp. The token may be in global or shared memory.
#pragma once

#include <cuda_fp8.h>

#include "backend/cuda/arithmetic.cuh"
#include "backend/cuda/warp.cuh"
#include "common/quantising.hpp"

namespace fanfold::gpu {

/// What a lane takes at a time.
struct Strip {
  static constexpr int kUnits = 2;
  static constexpr int kElements = protocol::kQuantisedMultiple;
  uint4 units[kUnits];
};
static_assert(sizeof(Strip) == Strip::kElements * sizeof(__nv_bfloat16));

/// The largest magnitude in `kBlockLanes` lanes. __hmax2 leaves NaN out.
template <int kBlockLanes>
__device__ __forceinline__ float block_amax(const Strip& strip) {
  const auto* pairs = reinterpret_cast<const __nv_bfloat162*>(&strip);
  __nv_bfloat162 amax = __float2bfloat162_rn(0);
#pragma unroll
  for (int i = 0; i < Strip::kElements / 2; ++i) amax = __hmax2(amax, __habs2(pairs[i]));
#pragma unroll
  for (int step = 1; step < kBlockLanes; step *= 2) {
    amax = __hmax2(amax, __shfl_xor_sync(kAllLanes, amax, step));
  }
  return fmaxf(__low2float(amax), __high2float(amax));
}

using StripFloats = Floats<__nv_bfloat16, uint4>;

__device__ __forceinline__ std::uint32_t pack_e2m1(const StripFloats& floats) {
  std::uint32_t nibbles = 0;
#pragma unroll
  for (int j = 0; j < StripFloats::kCount; ++j)
    nibbles |= protocol::to_e2m1(floats.values[j]) << 4 * j;
  return nibbles;
}

__device__ __forceinline__ std::uint32_t pack_e4m3(const StripFloats& floats, int first) {
  const auto pair = [&](int j) -> std::uint32_t {
    return __nv_cvt_float2_to_fp8x2({floats.values[j], floats.values[j + 1]}, __NV_SATFINITE,
                                    __NV_E4M3);
  };
  return pair(first) | pair(first + 2) << 16;
}

template <Quantisation kFormat>
__device__ __forceinline__ void quantise_as(const protocol::Quantising& row) {
  constexpr int kDepth = 2;
  constexpr protocol::NarrowFormat kSizes = protocol::describe(kFormat);
  constexpr int kBlockLanes = kSizes.block_elements / Strip::kElements;
  using Scale = std::conditional_t<kSizes.scale_bytes == 4, std::uint32_t, std::uint8_t>;

  const unsigned num_strips = static_cast<unsigned>(row.count) / Strip::kElements;
#pragma unroll 1
  for (unsigned first = 0; first < num_strips; first += kDepth * kWarpLanes) {
    Strip strips[kDepth]{};
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const unsigned index = first + i * kWarpLanes + lane_id();
      if (index < num_strips) strips[i] = reinterpret_cast<const Strip*>(row.from)[index];
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const auto scale =
          protocol::scale_block(kFormat, block_amax<kBlockLanes>(strips[i]), row.global_scale);
      const StripFloats low = StripFloats::widen(strips[i].units[0]).times(scale.factor);
      const StripFloats high = StripFloats::widen(strips[i].units[1]).times(scale.factor);
      const unsigned index = first + i * kWarpLanes + lane_id();
      if (index >= num_strips) continue;
      if constexpr (kSizes.elements_per_byte == 2) {
        reinterpret_cast<uint2*>(row.elements)[index] = {pack_e2m1(low), pack_e2m1(high)};
      } else {
        reinterpret_cast<uint4*>(row.elements)[index] = {pack_e4m3(low, 0), pack_e4m3(low, 4),
                                                         pack_e4m3(high, 0), pack_e4m3(high, 4)};
      }
      if (index % kBlockLanes == 0) {
        reinterpret_cast<Scale*>(row.scales)[index / kBlockLanes] =
            static_cast<Scale>(scale.stored);
      }
    }
  }
}

__device__ __noinline__ inline void quantise(protocol::Quantising row) {
  switch (row.format) {
    case Quantisation::kBlockFp8:
      return quantise_as<Quantisation::kBlockFp8>(row);
    case Quantisation::kBlockFp8PowerOfTwo:
      return quantise_as<Quantisation::kBlockFp8PowerOfTwo>(row);
    case Quantisation::kBlockFp8Ue8m0:
      return quantise_as<Quantisation::kBlockFp8Ue8m0>(row);
    case Quantisation::kMxFp8:
      return quantise_as<Quantisation::kMxFp8>(row);
    default:
      return quantise_as<Quantisation::kNvFp4>(row);
  }
}

}  // namespace fanfold::gpu
