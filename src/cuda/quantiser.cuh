// Quantises a token with a warp. Each lane takes eight elements at a time.
#pragma once

#include <cuda_fp8.h>

#include "cuda/vector_mover.cuh"
#include "protocol/quantising.hpp"

namespace fanfold::gpu {

/// The largest magnitude in `block_lanes` lanes. __hmax2 leaves NaN out.
__device__ __forceinline__ float block_amax(uint4 unit, int block_lanes) {
  const auto* pairs = reinterpret_cast<const __nv_bfloat162*>(&unit);
  __nv_bfloat162 amax = __float2bfloat162_rn(0);
#pragma unroll
  for (int i = 0; i < 4; ++i) amax = __hmax2(amax, __habs2(pairs[i]));
#pragma unroll
  for (int step = 1; step < kWarpLanes / 2; step *= 2) {
    if (step < block_lanes) amax = __hmax2(amax, __shfl_xor_sync(kAllLanes, amax, step));
  }
  return fmaxf(__low2float(amax), __high2float(amax));
}

template <Quantisation kFormat>
__device__ __forceinline__ void quantise_as(const protocol::Quantising& row) {
  constexpr int kDepth = 4;
  constexpr protocol::NarrowFormat kSizes = protocol::describe(kFormat);
  using Row = vector::Span<uint4, kDepth>;
  using Elements = Floats<__nv_bfloat16, uint4>;
  constexpr int kBlockLanes = kSizes.block_elements / Elements::kCount;

  const int num_bytes = row.count * 2;
#pragma unroll 1
  for (int at = 0; at < num_bytes; at += Row::kBytes) {
    const Row tokens = Row::load(row.from, at, num_bytes);
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const auto scale = protocol::scale_block(kFormat, block_amax(tokens.units[i], kBlockLanes), row.global_scale);
      const Elements scaled = Elements::widen(tokens.units[i]).times(scale.factor);
      const int first = Row::offset(at, i) / 2;
      if (first >= row.count) continue;

      if constexpr (kSizes.elements_per_byte == 2) {
        std::uint32_t nibbles = 0;
#pragma unroll
        for (int j = 0; j < Elements::kCount; ++j) nibbles |= protocol::to_e2m1(scaled.values[j]) << 4 * j;
        *reinterpret_cast<std::uint32_t*>(row.elements + first / 2) = nibbles;
      } else {
        const auto pair = [&](int j) -> std::uint32_t {
          return __nv_cvt_float2_to_fp8x2({scaled.values[j], scaled.values[j + 1]}, __NV_SATFINITE, __NV_E4M3);
        };
        *reinterpret_cast<uint2*>(row.elements + first) = {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
      }
      if (lane_id() % kBlockLanes != 0) continue;
      using Scale = std::conditional_t<kSizes.scale_bytes == 4, std::uint32_t, std::uint8_t>;
      reinterpret_cast<Scale*>(row.scales)[first / kSizes.block_elements] = static_cast<Scale>(scale.stored);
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
