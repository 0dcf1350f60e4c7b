// All of fanfold's inline PTX: what cuda::ptx lacks. Bulk copies need sm_90.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fanfold::gpu {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
inline constexpr bool kHasBulkCopies = false;
#else
inline constexpr bool kHasBulkCopies = true;
#endif

inline constexpr int kWarpLanes = 32;
inline constexpr std::uint32_t kAllLanes = 0xFFFFFFFFU;

__device__ __forceinline__ int lane_id() { return static_cast<int>(threadIdx.x % kWarpLanes); }

/// True in one lane, the same each time. All lanes must call it.
__device__ __forceinline__ bool elected() {
  std::uint32_t chosen = 0;
  asm volatile("{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff; selp.b32 %0, 1, 0, chosen; }"
               : "=r"(chosen));
  return chosen != 0;
}

/// For a line that is read or written once, so L2 lets go of it first.
__device__ __forceinline__ std::uint64_t passing_policy() {
  std::uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

/// For a line that is about to be read, so L2 lets go of it last.
__device__ __forceinline__ std::uint64_t lasting_policy() {
  std::uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// To .shared::cluster, it would be a call into the driver on sm_120.
__device__ __forceinline__ void bulk_load(std::byte* shared, const std::byte* global, int num_bytes,
                                          std::uint64_t* barrier) {
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
      "l"(global), "r"(num_bytes), "r"(shared_address(barrier)), "l"(passing_policy())
      : "memory");
}

__device__ __forceinline__ void bulk_store(std::byte* global, const std::byte* shared,
                                           int num_bytes, std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" ::"l"(
          global),
      "r"(shared_address(shared)), "r"(num_bytes), "l"(policy)
      : "memory");
}

/// CUDA 12.8's cuda::ptx lacks it.
__device__ __forceinline__ void fence_release_system() {
  asm volatile("fence.release.sys;" ::: "memory");
}

__device__ __forceinline__ void prefetch_line(const std::byte* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

__device__ __forceinline__ void store_vector(std::byte* global, uint4 value, std::uint64_t policy) {
  asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(global),
               "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "l"(policy)
               : "memory");
}

}  // namespace fanfold::gpu
