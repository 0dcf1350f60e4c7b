// CUDA runtime calls that throw, and handles that free themselves.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <string>

#include "fanfold/errors.hpp"

namespace fanfold::gpu {

inline void check(cudaError_t result, const char* action) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // so that a later call does not report it again
  throw Error(std::string("CUDA failed to ") + action + ": " + cudaGetErrorString(result));
}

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
  [[nodiscard]] bool has_happened() const {
    const cudaError_t result = cudaEventQuery(event_);
    if (result != cudaErrorNotReady) check(result, "finish a call");
    return result == cudaSuccess;
  }

 private:
  cudaEvent_t event_ = nullptr;
};

inline std::shared_ptr<CUstream_st> make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return {stream, cudaStreamDestroy};
}

inline std::shared_ptr<void> allocate_device_memory(std::int64_t num_bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, num_bytes), "allocate GPU memory");
  return {data, cudaFree};
}

/// Host memory that kernels reach at the same address.
inline std::shared_ptr<void> allocate_mapped_memory(std::int64_t num_bytes) {
  void* data = nullptr;
  check(cudaHostAlloc(&data, num_bytes, cudaHostAllocMapped | cudaHostAllocPortable),
        "allocate pinned memory");
  return {data, cudaFreeHost};
}

/// Zero unless the stream is being captured.
inline std::uint64_t capture_id(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(stream, &status, &id), "query a stream");
  return status == cudaStreamCaptureStatusNone ? 0 : id;
}

}  // namespace fanfold::gpu
