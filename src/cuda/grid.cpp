#include "cuda/grid.hpp"

#include <algorithm>
#include <array>

#include "cuda/runtime.hpp"
#include "protocol/worker.hpp"

namespace fanfold::gpu {
namespace {

constexpr int kWarpLanes = 32;
constexpr int kStageGrain = 512;
constexpr int kLeastStageBytes =
    protocol::round_up(static_cast<int>(sizeof(protocol::ListScratch)), kStageGrain);

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device), "query the GPU");
  return value;
}

}  // namespace

Device::Device(int index) : index_(index) {
  const DeviceGuard guard(index);
  hardware_.num_sms = attribute(cudaDevAttrMultiProcessorCount, index);
  hardware_.compute_capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor, index) +
                                 attribute(cudaDevAttrComputeCapabilityMinor, index);
  const int limit = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index);
  shared_bytes_ = limit;
  for (const void* kernel : all_kernels()) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), "load fanfold's kernels on this GPU");
    const int available = limit - static_cast<int>(attributes.sharedSizeBytes);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, available),
          "reserve shared memory");
    shared_bytes_ = std::min(shared_bytes_, available);
  }
}

BlockShape Device::fit(protocol::Call& call) const {
  using protocol::Operation;
  const void* kernel = kernel_for(call.operation, call.dtype);
  if (call.operation == Operation::kReject) return {kernel, 1, 0};

  const bool plans = call.operation == Operation::kPlan;
  const int least_bytes =
      plans ? call.plan.num_segments * static_cast<int>(sizeof(std::int32_t)) : kLeastStageBytes;
  call.team_size = std::min({call.team_size, kMaxWarps, shared_bytes_ / least_bytes});
  // Shared memory comes out of the first cache, which the vector mover needs for its loads.
  const bool stages = !plans && call.bulk_copies && hardware_.compute_capability >= 90;
  const int bytes_per_warp =
      stages ? shared_bytes_ / call.team_size / kStageGrain * kStageGrain : least_bytes;
  return {kernel, call.team_size, call.team_size * bytes_per_warp};
}

void launch_grid(const BlockShape& shape, int num_blocks, int num_ranks,
                 const protocol::Launch& launch, const Crowd& crowd, cudaStream_t stream) {
  std::array<void*, 2> arguments{const_cast<protocol::Launch*>(&launch), const_cast<Crowd*>(&crowd)};
  check(cudaLaunchKernel(shape.kernel, dim3(num_blocks, num_ranks), dim3(shape.num_warps * kWarpLanes),
                         arguments.data(), shape.shared_bytes, stream),
        "launch a kernel");
}

}  // namespace fanfold::gpu
