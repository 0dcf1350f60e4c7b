// The GPU divides small integers as floats.
#include <gtest/gtest.h>

#include "backend/cuda/runtime.hpp"
#include "common/portable.hpp"

namespace fanfold::tests {
namespace {

using protocol::kMaxSmallDividend;

/// A quotient never falls as its dividend rises, so the ends of each step stand for all of it.
__global__ void find_inexact_divisor(int* found) {
  const int divisor = blockIdx.x * blockDim.x + threadIdx.x + 1;
  for (int quotient = 0; quotient * divisor <= kMaxSmallDividend; ++quotient) {
    const int first = quotient * divisor;
    const int last = min(first + divisor - 1, kMaxSmallDividend);
    if (protocol::small_div(first, divisor) != quotient ||
        protocol::small_div(last, divisor) != quotient) {
      *found = divisor;
    }
  }
}

TEST(SmallDivision, IsExactForEveryDividendUpToItsLimit) {
  int gpus = 0;
  if (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) GTEST_SKIP() << "needs a CUDA GPU";
  const auto memory = gpu::allocate_mapped_memory(sizeof(int));
  int* found = static_cast<int*>(memory.get());
  *found = 0;
  constexpr int kThreads = 256;
  find_inexact_divisor<<<2 * kMaxSmallDividend / kThreads, kThreads>>>(found);
  gpu::check(cudaGetLastError(), "launch a kernel");
  gpu::check(cudaDeviceSynchronize(), "divide");
  EXPECT_EQ(*found, 0);
}

}  // namespace
}  // namespace fanfold::tests
