// A warp as a Signaller. The fences between ranks are all here.
#pragma once

#include <cuda/ptx>

#include "backend/cuda/terms.cuh"

namespace fanfold::gpu {

class Warp {
 public:
  static constexpr int kLanes = kWarpLanes;

  __device__ __forceinline__ static int lane() { return lane_id(); }
  /// The shuffle tells the compiler that all lanes agree.
  __device__ __forceinline__ static int index_in_team() {
    return gpu::from_lane(static_cast<int>(threadIdx.x / kLanes), 0);
  }
  __device__ __forceinline__ static void sync() { __syncwarp(); }
  __device__ __forceinline__ static void sync_team() { __syncthreads(); }
  __device__ __forceinline__ static std::uint32_t ballot(bool vote) { return gpu::ballot(vote); }
  __device__ __forceinline__ static std::uint32_t match(int key) {
    return __match_any_sync(kAllLanes, key);
  }
  template <class T>
  __device__ __forceinline__ static T from_lane(T value, int lane) {
    return gpu::from_lane(value, lane);
  }

  /// The barrier brings every lane's accesses before each signalling lane's fence.
  __device__ __forceinline__ static void release() {
    __syncwarp();
    // Before sm_90 there is no fence that only releases.
    if constexpr (kHasBulkCopies) {
      fence_release_system();
    } else {
      ::cuda::ptx::fence(::cuda::ptx::sem_acq_rel, ::cuda::ptx::scope_sys);
    }
  }

  __device__ __forceinline__ static void release_to_rank() {
    __syncwarp();
    ::cuda::ptx::fence(::cuda::ptx::sem_acq_rel, ::cuda::ptx::scope_gpu);
  }

  __device__ __forceinline__ static void signal(protocol::Signal& signal, std::uint64_t stamp) {
    protocol::SystemAtomic<std::uint64_t>(signal.stamp).store(stamp, protocol::kRelaxed);
  }

  __device__ __forceinline__ static std::uint64_t acquire(protocol::Signal& signal) {
    return protocol::SystemAtomic<std::uint64_t>(signal.stamp).load(protocol::kAcquire);
  }

  /// Carries what any lane acquired to all lanes, and on to bulk copies.
  __device__ __forceinline__ static void acquired() {
    __syncwarp();
    if constexpr (kHasBulkCopies) ::cuda::ptx::fence_proxy_async(::cuda::ptx::space_global);
  }

  __device__ __forceinline__ static void let_next_launch_start() {
    if constexpr (kHasBulkCopies) cudaTriggerProgrammaticLaunchCompletion();
  }

  /// Polls without acquiring, which would empty the SM's first cache each time.
  __device__ __forceinline__ static void pause(protocol::Signal& signal, std::uint64_t stamp,
                                               protocol::Status& /*status*/) {
    constexpr int kPolls = 128;
    constexpr unsigned kNapNs = 64;
    const protocol::SystemAtomic<std::uint64_t> word(signal.stamp);
#pragma unroll 1
    for (int i = 0; i < kPolls && word.load(protocol::kRelaxed) != stamp; ++i) __nanosleep(kNapNs);
  }

  __device__ __forceinline__ static std::uint64_t now_ns() {
    return ::cuda::ptx::get_sreg_globaltimer();
  }
};

}  // namespace fanfold::gpu
