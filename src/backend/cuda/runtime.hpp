// CUDA runtime calls that throw, and handles that free themselves.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <thread>

#include "backend/cuda/driver.hpp"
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

inline int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "find a GPU");
  return device;
}

/// Comes before any other CUDA call of a thread, which would make a context on its default GPU.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device), previous_(current_device()) {
    if (previous_ == device) return;
    driver_ = &driver();
    check(cudaSetDevice(device), "select the GPU");
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (previous_ == device_) return;
    // Selecting a GPU that the process has not used would make a context there.
    unsigned flags = 0;
    int is_active = 0;
    driver_->context_state(previous_, &flags, &is_active);
    is_active != 0 ? void(cudaSetDevice(previous_)) : void(driver_->set_context(nullptr));
  }

 private:
  int device_;
  int previous_;
  const Driver* driver_ = nullptr;
};

/// Frees or waits on any thread, during any capture, and after CUDA has failed.
template <class Action>
void clean_up(int device, Action action) noexcept {
  ignoring_errors([&] {
    const DeviceGuard guard(device);
    const RelaxedCapture relaxed;
    action();
  });
}

/// Owns something that was made on the current GPU.
template <class T>
std::shared_ptr<T> owning(T* handle, cudaError_t (*free)(T*)) {
  return {handle,
          [free, device = current_device()](T* owned) { clean_up(device, [&] { free(owned); }); }};
}

using Time = std::chrono::steady_clock::time_point;

/// Whether `is_done()` by `until`. A blocking wait could not be interrupted. It naps between polls
/// once the whole wait, which began at `start`, has grown long.
template <class Test>
bool poll(Time start, Time until, Test is_done) {
  constexpr std::chrono::milliseconds kSpin{2};
  constexpr std::chrono::microseconds kNap{50};
  while (!is_done()) {
    const Time now = std::chrono::steady_clock::now();
    if (now > until) return false;
    now - start < kSpin ? std::this_thread::yield() : std::this_thread::sleep_for(kNap);
  }
  return true;
}

class Event {
 public:
  Event() {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
    event_ = owning(event, cudaEventDestroy);
  }

  void record(cudaStream_t stream) {
    check(cudaEventRecord(event_.get(), stream), "record an event");
  }
  void hold_back(cudaStream_t stream) const {
    check(cudaStreamWaitEvent(stream, event_.get()), "order two streams");
  }

  /// Whether it happens in time, as for `poll`.
  [[nodiscard]] bool wait(Time start, Time until) const {
    return poll(start, until, [&] {
      const cudaError_t result = cudaEventQuery(event_.get());
      if (result != cudaErrorNotReady) check(result, "finish a call");
      return result == cudaSuccess;
    });
  }

 private:
  std::shared_ptr<CUevent_st> event_;
};

/// CUDA clamps a priority to the most urgent that the GPU has.
inline constexpr int kUrgent = -100;

inline std::shared_ptr<CUstream_st> make_stream(int priority = 0) {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority), "create a stream");
  return owning(stream, cudaStreamDestroy);
}

inline std::shared_ptr<void> allocate_device_memory(std::int64_t num_bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, num_bytes), "allocate GPU memory");
  return owning(data, cudaFree);
}

/// Host memory that kernels reach at the same address.
inline std::shared_ptr<void> allocate_mapped_memory(std::int64_t num_bytes) {
  void* data = nullptr;
  check(cudaHostAlloc(&data, num_bytes, cudaHostAllocMapped | cudaHostAllocPortable),
        "allocate pinned memory");
  return owning(data, cudaFreeHost);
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
