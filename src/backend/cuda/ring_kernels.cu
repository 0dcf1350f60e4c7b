#include "backend/cuda/entry.cuh"
#include "backend/cuda/worker.cuh"
#include "protocol/ring/exchange.hpp"

namespace fanfold::gpu {
namespace {

using protocol::Context;
using protocol::Launch;
using protocol::Operation;

__global__ void __launch_bounds__(kMaxPlanningWarps* kWarpLanes, 1)
    plan(const __grid_constant__ Launch own, const __grid_constant__ MergedGrid merged) {
  __shared__ Context context;
  const Launch& launch = enter(context, own, merged);
  await_earlier_kernels();
  if (static_cast<int>(blockIdx.x) >= context.call.num_teams) return;
  Warp warp;
  run_planning(warp, context, launch, blockIdx.x, reinterpret_cast<std::int32_t*>(dynamic_shared));
}

template <Operation kOperation, class T>
__global__ void __launch_bounds__(kMaxWarps* kWarpLanes, 1)
    exchange(const __grid_constant__ Launch own, const __grid_constant__ MergedGrid merged) {
  __shared__ Context context;
  __shared__ std::uint64_t barriers[kMaxWarps];
  const Launch& launch = enter(context, own, merged);
  Worker<T> worker(context.call, barriers);
  await_earlier_kernels();
  if (static_cast<int>(blockIdx.x) >= context.call.num_teams) return;
  protocol::run_exchange<kOperation>(worker, context, launch);
}

__global__ void reject(const __grid_constant__ Launch own,
                       const __grid_constant__ MergedGrid /*merged*/) {
  Warp warp;
  reject_call(warp, own.call);
}

__global__ void stage(const __grid_constant__ Launch launch, Launch* to) {
  copy_with_block(*to, launch);
}

}  // namespace

const void* ring_kernel(Operation operation, DType dtype) {
  switch (operation) {
    case Operation::kPlan:
      return address(plan);
    case Operation::kFanOut:
      return address(exchange<Operation::kFanOut, float>);
    case Operation::kFold:
      return kernel_summing(dtype, []<class T>(T) { return exchange<Operation::kFold, T>; });
    case Operation::kScale:
      return kernel_summing(dtype, []<class T>(T) { return exchange<Operation::kScale, T>; });
    case Operation::kReject:
      break;
  }
  return address(reject);
}

const void* staging_kernel() { return address(stage); }

}  // namespace fanfold::gpu
