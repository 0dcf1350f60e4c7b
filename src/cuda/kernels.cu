#include "cuda/kernels.hpp"
#include "cuda/worker.cuh"
#include "protocol/exchange.hpp"
#include "protocol/planning.hpp"

namespace fanfold::gpu {
namespace {

using protocol::Context;
using protocol::Launch;
using protocol::Operation;

extern __shared__ __align__(128) std::byte dynamic_shared[];

template <class T>
__device__ __forceinline__ void copy_with_block(T& to, const T& from) {
  static_assert(sizeof(T) % sizeof(std::uint64_t) == 0);
  for (unsigned i = threadIdx.x; i < sizeof(T) / sizeof(std::uint64_t); i += blockDim.x) {
    reinterpret_cast<std::uint64_t*>(&to)[i] = reinterpret_cast<const std::uint64_t*>(&from)[i];
  }
}

/// Copies the call of this block's rank into its context, and returns that rank's launch.
__device__ __forceinline__ const Launch& enter(Context& context, const Launch& own,
                                               const Crowd& crowd) {
  const Launch& launch = crowd.launches == nullptr ? own : crowd.launches[crowd.ranks[blockIdx.y]];
  copy_with_block(context.call, launch.call);
  __syncthreads();
  constexpr std::uint64_t kLastChanceNs = 1'000'000;
  if (crowd.overdue && threadIdx.x == 0) context.call.timeout_ns = kLastChanceNs;
  return launch;
}

__global__ void __launch_bounds__(kMaxWarps* kWarpLanes, 1)
    plan(const __grid_constant__ Launch own, const __grid_constant__ Crowd crowd) {
  __shared__ Context context;
  const Launch& launch = enter(context, own, crowd);
  if (static_cast<int>(blockIdx.x) >= context.call.num_teams) return;
  Warp warp;
  run_planning(warp, context, launch, blockIdx.x, reinterpret_cast<std::int32_t*>(dynamic_shared));
}

template <Operation kOperation, class T>
__global__ void __launch_bounds__(kMaxWarps* kWarpLanes, 1)
    exchange(const __grid_constant__ Launch own, const __grid_constant__ Crowd crowd) {
  __shared__ Context context;
  __shared__ std::uint64_t barriers[kMaxWarps];
  const Launch& launch = enter(context, own, crowd);
  if (static_cast<int>(blockIdx.x) >= context.call.num_teams) return;
  const int warp = Warp::index_in_team();
  const int stage_bytes = ptx::get_sreg_dynamic_smem_size() / (blockDim.x / kWarpLanes);
  Worker<T> worker(context.call, dynamic_shared + warp * stage_bytes, stage_bytes, barriers + warp);
  protocol::run_exchange<kOperation>(worker, context, launch);
}

__global__ void reject(const __grid_constant__ Launch own, const __grid_constant__ Crowd /*crowd*/) {
  Warp warp;
  reject_call(warp, own.call);
}

__global__ void stage(const __grid_constant__ Launch launch, Launch* to) {
  copy_with_block(*to, launch);
}

template <class Kernel>
const void* address(Kernel kernel) {
  return reinterpret_cast<const void*>(kernel);
}

template <Operation kOperation>
const void* summing_kernel(DType dtype) {
  if (dtype == DType::kBFloat16) return address(exchange<kOperation, __nv_bfloat16>);
  if (dtype == DType::kFloat16) return address(exchange<kOperation, __half>);
  return address(exchange<kOperation, float>);
}

}  // namespace

const void* kernel_for(Operation operation, DType dtype) {
  switch (operation) {
    case Operation::kPlan:
      return address(plan);
    case Operation::kFanOut:
      return address(exchange<Operation::kFanOut, float>);
    case Operation::kFold:
      return summing_kernel<Operation::kFold>(dtype);
    case Operation::kScale:
      return summing_kernel<Operation::kScale>(dtype);
    case Operation::kReject:
      break;
  }
  return address(reject);
}

const void* staging_kernel() { return address(stage); }

std::vector<const void*> all_kernels() {
  std::vector<const void*> kernels{staging_kernel()};
  for (int operation = 0; operation <= static_cast<int>(Operation::kReject); ++operation) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
      kernels.push_back(kernel_for(static_cast<Operation>(operation), dtype));
    }
  }
  return kernels;
}

}  // namespace fanfold::gpu
