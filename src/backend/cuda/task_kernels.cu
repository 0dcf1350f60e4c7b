#include "backend/cuda/entry.cuh"
#include "backend/cuda/worker.cuh"
#include "internode/stages/run.hpp"

namespace fanfold::gpu {
namespace {

using protocol::Context;
using protocol::Step;
using protocol::Task;

__device__ __forceinline__ void enter(Context& context, const Task& task) {
  copy_with_block(context.call, task.call);
  __syncthreads();
}

__global__ void __launch_bounds__(kMaxPlanningWarps* kWarpLanes, 1)
    bookkeep(const __grid_constant__ Task task) {
  __shared__ Context context;
  enter(context, task);
  Warp warp;
  run_bookkeeping(warp, context, task.arguments, blockIdx.x,
                  reinterpret_cast<std::int32_t*>(dynamic_shared));
}

template <bool kUnpacks, class T>
__global__ void __launch_bounds__(kMaxWarps* kWarpLanes, 1)
    move(const __grid_constant__ Task task) {
  __shared__ Context context;
  __shared__ std::uint64_t barriers[kMaxWarps];
  enter(context, task);
  Worker<T> worker(context.call, barriers);
  if constexpr (kUnpacks) {
    run_unpacking(worker, context, task.arguments, blockIdx.x);
  } else {
    run_copying(worker, context, task.arguments, blockIdx.x);
  }
}

}  // namespace

const void* task_kernel(Step step, DType dtype) {
  if (step == Step::kUnpack) return kernel_summing(dtype, []<class T>(T) { return move<true, T>; });
  return moves_rows(step) ? address(move<false, float>) : address(bookkeep);
}

}  // namespace fanfold::gpu
