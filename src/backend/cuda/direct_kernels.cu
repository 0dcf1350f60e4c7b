#include "backend/cuda/entry.cuh"
#include "backend/cuda/worker.cuh"
#include "protocol/low_latency/direct.hpp"

namespace fanfold::gpu {
namespace {

using protocol::Operation;

template <Operation kOperation, class T>
__global__ void __launch_bounds__(kMaxDirectWarps* kWarpLanes, 1)
    direct(const __grid_constant__ protocol::Launch own,
           const __grid_constant__ MergedGrid merged) {
  __shared__ protocol::Context context;
  __shared__ std::uint64_t barriers[kMaxDirectWarps];
  const protocol::Launch& launch = enter(context, own, merged);
  Worker<T> worker(context.call, barriers);
  await_earlier_kernels();
  if (static_cast<int>(blockIdx.x) >= context.call.num_teams) return;
  protocol::run_direct<kOperation>(worker, context, launch, blockIdx.x);
}

}  // namespace

const void* direct_kernel(Operation operation, DType dtype) {
  if (operation != Operation::kFold) return address(direct<Operation::kFanOut, float>);
  return kernel_summing(dtype, []<class T>(T) { return direct<Operation::kFold, T>; });
}

}  // namespace fanfold::gpu
