// The protocol's own steps, each in a kernel small enough that fences_test.cpp can read its PTX.
#include "backend/cuda/worker.cuh"
#include "protocol/ring/exchange.hpp"

using namespace fanfold::protocol;
using Worker = fanfold::gpu::Worker<__nv_bfloat16>;

namespace {

__shared__ Context context;
__shared__ std::uint64_t barriers[1];

__device__ __forceinline__ void copy_row(Worker& worker, std::byte* from, std::byte* to, int size) {
  worker.fan_out(1, [&](int) { return Term{from, to, 1.0F, true}; }, size, Flow::kIntoWindow);
}

}  // namespace

extern "C" __global__ void publishing(Signal* signal, std::byte* from, std::byte* to, int size) {
  Worker worker(context.call, barriers);
  copy_row(worker, from, to, size);
  worker.finish_moves();
  publish(worker, 1, 1, [&](int) { return signal; });
}

extern "C" __global__ void awaiting(Signal* signal, std::byte* from, std::byte* to, int size) {
  Worker worker(context.call, barriers);
  if (await(worker, context, signal, 1, 1)) copy_row(worker, from, to, size);
}

extern "C" __global__ void awaiting_peers(PerRank<Signal>* signals, std::byte* from, std::byte* to,
                                          int size) {
  Worker worker(context.call, barriers);
  if (await_peers(worker, context, *signals)) copy_row(worker, from, to, size);
}

extern "C" __global__ void arriving(std::uint32_t* counter, int count, bool* is_last) {
  Worker worker(context.call, barriers);
  *is_last = arrives_last(worker, *counter, count);
}

extern "C" __global__ void sharing_the_stage(std::byte* from, std::byte* to, int size) {
  Worker worker(context.call, barriers);
  worker.with_scratch([&](ListScratch& scratch) { scratch.rows[worker.lane()] = size; });
  copy_row(worker, from, to, size);
}

extern "C" __global__ void folding(const Launch* launch) {
  Worker worker(context.call, barriers);
  run_exchange<Operation::kFold>(worker, context, *launch);
}
