// The GPU's arithmetic on a lane's share of a row. Both movers use it, so they give the same bits.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cuda/std/array>
#include <cuda/std/bit>
#include <type_traits>

#include "backend/cuda/ptx.cuh"

namespace fanfold::gpu {

/// The elements of type T that one access of type Unit holds, in FP32.
template <class T, class Unit>
struct Floats {
  static constexpr int kCount = sizeof(Unit) / sizeof(T);
  static constexpr bool kPaired = sizeof(T) == 2 && kCount > 1;
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

  float values[kCount];

  /// Adding to -0 changes nothing, not even the sign of a zero.
  __device__ __forceinline__ static Floats nothing() {
    Floats floats;
#pragma unroll
    for (float& value : floats.values) value = -0.0F;
    return floats;
  }

  __device__ __forceinline__ static Floats widen(Unit unit) {
    Floats floats;
    if constexpr (kPaired && std::is_same_v<T, __nv_bfloat16>) {
      // One instruction for each element, where the library's conversion takes three for two.
      const auto words = ::cuda::std::bit_cast<::cuda::std::array<unsigned, kCount / 2>>(unit);
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        floats.values[2 * i] = __uint_as_float(words[i] << 16);
        floats.values[2 * i + 1] = __uint_as_float(words[i] & 0xFFFF0000U);
      }
    } else {
      const auto* elements = reinterpret_cast<const T*>(&unit);
#pragma unroll
      for (int i = 0; i < kCount; ++i) floats.values[i] = static_cast<float>(elements[i]);
    }
    return floats;
  }

  __device__ __forceinline__ Unit narrow() const {
    Unit unit;
    if constexpr (kPaired) {
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        Pair& pair = reinterpret_cast<Pair*>(&unit)[i];
        if constexpr (std::is_same_v<T, __half>) {
          pair = __floats2half2_rn(values[2 * i], values[2 * i + 1]);
        } else {
          pair = __floats2bfloat162_rn(values[2 * i], values[2 * i + 1]);
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) reinterpret_cast<T*>(&unit)[i] = static_cast<T>(values[i]);
    }
    return unit;
  }

  __device__ __forceinline__ void add(float weight, Unit unit) {
    const Floats row = widen(unit);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = __fmaf_rn(weight, row.values[i], values[i]);
  }

  __device__ __forceinline__ Floats times(float weight) const {
    Floats product;
#pragma unroll
    for (int i = 0; i < kCount; ++i) product.values[i] = weight * values[i];
    return product;
  }

  __device__ __forceinline__ float dot(Unit unit, float sum) const {
    const Floats row = widen(unit);
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum = __fmaf_rn(values[i], row.values[i], sum);
    return sum;
  }

  /// A 16-bit add rounds exactly as an FP32 add followed by a conversion, at a sixth of the work.
  __device__ __forceinline__ static Unit add_two(Unit a, Unit b) {
    if constexpr (kPaired) {
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        Pair& sum = reinterpret_cast<Pair*>(&a)[i];
        sum = __hadd2(sum, reinterpret_cast<const Pair*>(&b)[i]);
      }
      return a;
    } else {
      Floats sum = widen(a);
      sum.add(1.0F, b);
      return sum.narrow();
    }
  }
};

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int step = kWarpLanes / 2; step > 0; step /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, step);
  }
  return value;
}

}  // namespace fanfold::gpu
