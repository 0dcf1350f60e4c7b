#include "backend/cuda/grid.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "backend/cuda/runtime.hpp"
#include "protocol/core/worker.hpp"

namespace fanfold::gpu {
namespace {

using protocol::Operation;

constexpr int kWarpLanes = 32;
constexpr int kStageGrain = 512;
constexpr int kLeastStageBytes =
    protocol::round_up(static_cast<int>(sizeof(protocol::ListScratch)), kStageGrain);

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device), "query the GPU");
  return value;
}

std::set<const void*> all_kernels() {
  using protocol::Step;
  std::set<const void*> kernels{staging_kernel(), task_kernel(Step::kCount, {}),
                                task_kernel(Step::kPack, {})};
  for (int operation = 0; operation <= static_cast<int>(Operation::kReject); ++operation) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
      kernels.insert({ring_kernel(static_cast<Operation>(operation), dtype),
                      direct_kernel(static_cast<Operation>(operation), dtype),
                      task_kernel(Step::kUnpack, dtype)});
    }
  }
  return kernels;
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
    has_hopper_code_ &= attributes.ptxVersion >= 90;
    const int available = limit - static_cast<int>(attributes.sharedSizeBytes);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, available),
          "reserve shared memory");
    shared_bytes_ = std::min(shared_bytes_, available);
  }
}

BlockShape Device::fit(protocol::Call& call) const {
  const auto kernel_for = call.tries_direct ? direct_kernel : ring_kernel;
  const void* kernel = kernel_for(call.operation, call.dtype);
  if (call.operation == Operation::kReject) return {kernel, 1, 0, false};
  return call.plans && !call.tries_direct ? fit_counters(kernel, call) : fit_movers(kernel, call);
}

BlockShape Device::fit(protocol::Task& task) const {
  const protocol::Step step = task.arguments.step;
  const void* kernel = task_kernel(step, task.call.dtype);
  task.call.team_size = moves_rows(step) ? kMaxWarps : kMaxPlanningWarps;
  if (step == protocol::Step::kCount) return fit_counters(kernel, task.call);
  return moves_rows(step) ? fit_movers(kernel, task.call) : BlockShape{kernel, kMaxPlanningWarps};
}

BlockShape Device::fit_counters(const void* kernel, protocol::Call& call) const {
  const int word_bytes = sizeof(std::int32_t);
  call.team_size = std::min(
      {call.team_size, kMaxPlanningWarps, shared_bytes_ / word_bytes / call.plan.num_keys});
  return {kernel, call.team_size, call.plan.scratch_words(call.team_size) * word_bytes,
          has_hopper_code_};
}

BlockShape Device::fit_movers(const void* kernel, protocol::Call& call) const {
  static_assert(kLeastStageBytes >= protocol::kMaxDirectSegments * sizeof(std::int32_t));
  call.team_size = std::min({call.team_size, call.tries_direct ? kMaxDirectWarps : kMaxWarps,
                             shared_bytes_ / kLeastStageBytes});
  // Shared memory comes out of the first cache, which the vector mover needs for its loads.
  const bool stages = has_hopper_code_ && call.bulk_copies && call.num_payloads > 0 &&
                      call.payloads[0].num_bytes % 16 == 0;
  call.stage_bytes =
      stages ? shared_bytes_ / call.team_size / kStageGrain * kStageGrain : kLeastStageBytes;
  return {kernel, call.team_size, call.team_size * call.stage_bytes, has_hopper_code_};
}

void launch_grid(const BlockShape& shape, int num_blocks, int num_ranks,
                 const protocol::Launch& launch, const MergedGrid& merged, cudaStream_t stream) {
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  // A merged grid reads its launches before it waits for earlier kernels.
  const bool starts_early = shape.may_start_early && merged.launches == nullptr;
  const cudaLaunchConfig_t config{.gridDim = dim3(num_blocks, num_ranks),
                                  .blockDim = dim3(shape.num_warps * kWarpLanes),
                                  .dynamicSmemBytes = static_cast<std::size_t>(shape.shared_bytes),
                                  .stream = stream,
                                  .attrs = &early,
                                  .numAttrs = starts_early ? 1U : 0U};
  std::array<void*, 2> arguments{const_cast<protocol::Launch*>(&launch),
                                 const_cast<MergedGrid*>(&merged)};
  check(cudaLaunchKernelExC(&config, shape.kernel, arguments.data()), "launch a kernel");
}

void launch_task(const BlockShape& shape, const protocol::Task& task, cudaStream_t stream) {
  void* argument = const_cast<protocol::Task*>(&task);
  check(cudaLaunchKernel(shape.kernel, dim3(task.call.num_teams),
                         dim3(shape.num_warps * kWarpLanes), &argument, shape.shared_bytes, stream),
        "launch a kernel");
}

}  // namespace fanfold::gpu
