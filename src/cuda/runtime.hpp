// CUDA runtime calls that throw, and handles that free themselves.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <thread>

#include "fanfold/errors.hpp"

namespace fanfold::gpu {

inline void check(cudaError_t result, const char* action) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // so that a later call does not report it again
  throw Error(std::string("CUDA failed to ") + action + ": " + cudaGetErrorString(result));
}

/// For clean-ups and probes. True if the action succeeded.
template <class Action>
bool ignoring_errors(Action action) noexcept {
  try {
    action();
    return true;
  } catch (const Error&) {
    return false;
  }
}

/// Lets this thread work on other streams while some stream is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "find a GPU");
    if (previous_ != device) check(cudaSetDevice(device), "select the GPU");
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_;
  int previous_ = 0;
};

class Event {
 public:
  Event() { check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "create an event"); }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() { cudaEventDestroy(event_); }

  void record(cudaStream_t stream) { check(cudaEventRecord(event_, stream), "record an event"); }
  void hold_back(cudaStream_t stream) const {
    check(cudaStreamWaitEvent(stream, event_), "order two streams");
  }

  /// Whether it happens by `until`. It polls, because a blocking wait could not be interrupted, and
  /// naps between polls once the whole wait, which began at `start`, has grown long.
  using Time = std::chrono::steady_clock::time_point;
  [[nodiscard]] bool wait(Time start, Time until) const {
    constexpr std::chrono::milliseconds kSpin{2};
    constexpr std::chrono::microseconds kNap{50};
    while (true) {
      const cudaError_t result = cudaEventQuery(event_);
      if (result != cudaErrorNotReady) return check(result, "finish a call"), true;
      const Time now = std::chrono::steady_clock::now();
      if (now > until) return false;
      now - start < kSpin ? std::this_thread::yield() : std::this_thread::sleep_for(kNap);
    }
  }

 private:
  cudaEvent_t event_ = nullptr;
};

/// CUDA clamps a priority to the most urgent that the GPU has.
inline constexpr int kUrgent = -100;

inline std::shared_ptr<CUstream_st> make_stream(int priority = 0) {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority), "create a stream");
  return {stream, cudaStreamDestroy};
}

inline std::shared_ptr<void> allocate_device_memory(std::int64_t num_bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, num_bytes), "allocate GPU memory");
  return {data, [](void* memory) {
            const RelaxedCapture relaxed;
            cudaFree(memory);
          }};
}

/// Host memory that kernels reach at the same address.
inline std::shared_ptr<void> allocate_mapped_memory(std::int64_t num_bytes) {
  void* data = nullptr;
  check(cudaHostAlloc(&data, num_bytes, cudaHostAllocMapped | cudaHostAllocPortable),
        "allocate pinned memory");
  return {data, [](void* memory) {
            const RelaxedCapture relaxed;
            cudaFreeHost(memory);
          }};
}

/// Zero unless the stream is being captured.
inline std::uint64_t capture_id(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(stream, &status, &id), "query a stream");
  return status == cudaStreamCaptureStatusNone ? 0 : id;
}

/// Makes the graph that is capturing `stream` an owner of `resource`.
inline void retain_in_graph(cudaStream_t stream, const std::shared_ptr<void>& resource) {
  using Owner = std::shared_ptr<void>;
  cudaStreamCaptureStatus status{};
  cudaGraph_t graph = nullptr;
  check(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph), "query a stream");
  cudaUserObject_t object = nullptr;
  const auto destroy = [](void* owner) { delete static_cast<Owner*>(owner); };
  check(cudaUserObjectCreate(&object, new Owner(resource), destroy, 1,
                             cudaUserObjectNoDestructorSync),
        "tie memory to a graph");
  check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove),
        "tie memory to a graph");
}

}  // namespace fanfold::gpu
