// What every kernel does first.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "backend/cuda/kernels.hpp"
#include "backend/cuda/ptx.cuh"

namespace fanfold::gpu {

template <class T>
__device__ __forceinline__ void copy_with_block(T& to, const T& from) {
  static_assert(sizeof(T) % sizeof(std::uint64_t) == 0);
  for (unsigned i = threadIdx.x; i < sizeof(T) / sizeof(std::uint64_t); i += blockDim.x) {
    reinterpret_cast<std::uint64_t*>(&to)[i] = reinterpret_cast<const std::uint64_t*>(&from)[i];
  }
}

/// Copies the call of this block's rank into its context, and returns that rank's launch.
__device__ __forceinline__ const protocol::Launch& enter(protocol::Context& context,
                                                         const protocol::Launch& own,
                                                         const MergedGrid& merged) {
  const auto& launch = merged.launches == nullptr ? own : merged.launches[merged.ranks[blockIdx.y]];
  copy_with_block(context.call, launch.call);
  __syncthreads();
  constexpr std::uint64_t kLastChanceNs = 1'000'000;
  if (merged.overdue || merged.only_plans) {
    if (threadIdx.x == 0 && merged.overdue) context.call.timeout_ns = kLastChanceNs;
    if (threadIdx.x == 0 && merged.only_plans && context.call.plans) context.call.num_payloads = 0;
    __syncthreads();
  }
  return launch;
}

/// A launch may begin while the kernel before it runs, so this comes before any use of memory.
__device__ __forceinline__ void await_earlier_kernels() {
  if constexpr (kHasBulkCopies) cudaGridDependencySynchronize();
}

template <class Kernel>
const void* address(Kernel kernel) {
  return reinterpret_cast<const void*>(kernel);
}

/// The kernel that `pick` gives for the element type of `dtype`.
template <class Pick>
const void* kernel_summing(DType dtype, Pick pick) {
  if (dtype == DType::kBFloat16) return address(pick(__nv_bfloat16{}));
  if (dtype == DType::kFloat16) return address(pick(__half{}));
  return address(pick(float{}));
}

}  // namespace fanfold::gpu
