// What lets one source compile for the host and the device.
#pragma once

#include <cassert>
#include <cstdint>

#ifdef __CUDACC__
#include <cuda/atomic>
#include <cuda/std/bit>
#define FANFOLD_HD __host__ __device__ __forceinline__
#define FANFOLD_WORK __device__ __forceinline__
#define FANFOLD_COLD __device__ __noinline__
#define FANFOLD_PRAGMA(text) _Pragma(#text)
#define FANFOLD_UNROLL FANFOLD_PRAGMA(unroll)
#define FANFOLD_UNROLL_BY(count) FANFOLD_PRAGMA(unroll count)
#else
#include <atomic>
#include <bit>
#define FANFOLD_HD inline
#define FANFOLD_WORK inline
#define FANFOLD_COLD
#define FANFOLD_UNROLL
#define FANFOLD_UNROLL_BY(count)
#endif
// A small call runs most code once, so it pays for every instruction that it has to fetch.
#define FANFOLD_ROLLED FANFOLD_UNROLL_BY(1)

namespace fanfold::protocol {

// An atomic is named for who shares it: one team, one rank, or all ranks and the host.
#ifdef __CUDACC__
namespace stdlib = ::cuda::std;
template <class T>
using TeamAtomic = ::cuda::atomic_ref<T, ::cuda::thread_scope_block>;
template <class T>
using RankAtomic = ::cuda::atomic_ref<T, ::cuda::thread_scope_device>;
template <class T>
using SystemAtomic = ::cuda::atomic_ref<T, ::cuda::thread_scope_system>;
#else
namespace stdlib = ::std;
template <class T>
using TeamAtomic = std::atomic_ref<T>;
template <class T>
using RankAtomic = std::atomic_ref<T>;
template <class T>
using SystemAtomic = std::atomic_ref<T>;
#endif

inline constexpr auto kRelaxed = stdlib::memory_order_relaxed;
inline constexpr auto kAcquire = stdlib::memory_order_acquire;
inline constexpr auto kRelease = stdlib::memory_order_release;
inline constexpr auto kAcquireRelease = stdlib::memory_order_acq_rel;

// By value, since device code cannot bind a reference to a host constant as std::min would.
template <class T>
FANFOLD_HD constexpr T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FANFOLD_HD constexpr T most(T a, T b) {
  return a < b ? b : a;
}

/// `low` wins if the bounds cross.
template <class T>
FANFOLD_HD constexpr T bounded(T value, T low, T high) {
  return most(low, least(value, high));
}

template <class T>
FANFOLD_HD constexpr T ceil_div(T value, T divisor) {
  return value > 0 ? (value - 1) / divisor + 1 : 0;
}

template <class T>
FANFOLD_HD constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

inline constexpr int kMaxSmallDividend = 1 << 20;

/// Exact from 0 to that limit, in a third of a GPU's usual instructions. The added half keeps the
/// quotient further from a whole number than the float division's error of 2 ulp.
FANFOLD_WORK int small_div(int dividend, int divisor) {
#ifdef __CUDACC__
  return __float2int_rz(
      __fdividef(static_cast<float>(dividend) + 0.5F, static_cast<float>(divisor)));
#else
  assert(dividend >= 0 && dividend <= kMaxSmallDividend && divisor > 0);
  return dividend / divisor;
#endif
}

FANFOLD_WORK int small_mod(int dividend, int divisor) {
  return dividend - small_div(dividend, divisor) * divisor;
}

FANFOLD_WORK int small_ceil_div(int dividend, int divisor) {
  return small_div(dividend + divisor - 1, divisor);
}

}  // namespace fanfold::protocol
