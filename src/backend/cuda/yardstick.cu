#include "fanfold/yardstick.hpp"

#include "backend/cuda/runtime.hpp"

namespace fanfold {
namespace {

constexpr int kThreads = 1024;
constexpr int kDepth = 8;

__global__ void __launch_bounds__(kThreads) copy(uint4* to, const uint4* from, std::int64_t count) {
  for (std::int64_t base = threadIdx.x; base < count; base += kDepth * kThreads) {
    uint4 units[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (base + i * kThreads < count) units[i] = from[base + i * kThreads];
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (base + i * kThreads < count) to[base + i * kThreads] = units[i];
    }
  }
}

}  // namespace

void copy_on_one_sm(void* to, const void* from, std::int64_t num_bytes, Stream stream) {
  copy<<<1, kThreads, 0, stream>>>(static_cast<uint4*>(to), static_cast<const uint4*>(from),
                                   num_bytes / sizeof(uint4));
  gpu::check(cudaGetLastError(), "launch a copy");
}

}  // namespace fanfold
