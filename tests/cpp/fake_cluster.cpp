#include "fake_cluster.hpp"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace {

fanfold::tests::FakeCluster* cluster = nullptr;
thread_local int device = 0;
thread_local std::size_t latest_message_bytes = 0;

/// As in CUDA, most calls make a context on the thread's device.
cudaError_t touch() {
  const std::scoped_lock lock(cluster->mutex);
  cluster->contexts.insert(device);
  return cudaSuccess;
}

cudaError_t allocate(void** data, std::size_t size) {
  constexpr std::size_t kPage = 4096;
  *data = std::aligned_alloc(kPage, (size / kPage + 1) * kPage);
  return touch();
}

int gpu_of(void* nvml_handle) {
  return static_cast<int>(std::bit_cast<std::intptr_t>(nvml_handle) - 1);
}

}  // namespace

fanfold::tests::FakeCluster::FakeCluster() { cluster = this; }
fanfold::tests::FakeCluster::~FakeCluster() { cluster = nullptr; }

// NOLINTBEGIN: the names and signatures are NVIDIA's and the linker's
struct ncclComm {
  int polls_left;
};

extern "C" {

void* __real_dlopen(const char*, int);
void* __real_dlsym(void*, const char*);
void* __wrap_dlopen(const char*, int flags) { return __real_dlopen(nullptr, flags); }
void* __wrap_dlsym(void* library, const char* name) {
  const bool is_missing = cluster != nullptr && cluster->missing_symbol == name;
  return __real_dlsym(library, is_missing ? "a missing symbol" : name);
}

// The runtime.

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaGetDevice(int* found) { return *found = device, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) { return *count = cluster->num_gpus, cudaSuccess; }
cudaError_t cudaSetDevice(int chosen) { return device = chosen, touch(); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  properties->uuid.bytes[0] = static_cast<char>(gpu + 1);
  return cudaSuccess;
}
cudaError_t cudaDeviceGetPCIBusId(char* id, int, int gpu) {
  return std::strcpy(id, std::to_string(gpu).c_str()), cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
  *value = 0;
  if (name == cudaDevAttrMultiProcessorCount) *value = 132;
  if (name == cudaDevAttrComputeCapabilityMajor) *value = 9;
  if (name == cudaDevAttrMaxSharedMemoryPerBlockOptin) *value = 227 << 10;
  return cudaSuccess;
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  return attributes->ptxVersion = cluster->ptx_version, touch();
}
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return touch(); }
cudaError_t cudaMalloc(void** data, size_t size) { return allocate(data, size); }
cudaError_t cudaHostAlloc(void** data, size_t size, unsigned) { return allocate(data, size); }
cudaError_t cudaFree(void* data) { return std::free(data), touch(); }
cudaError_t cudaFreeHost(void* data) { return std::free(data), touch(); }
cudaError_t cudaMemcpyAsync(void*, const void*, size_t, cudaMemcpyKind, cudaStream_t) {
  return touch();
}
cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t) { return touch(); }
cudaError_t cudaDeviceSynchronize() { return touch(); }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return touch(); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t*, unsigned, int) { return touch(); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return touch(); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return touch(); }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return touch(); }
#if CUDART_VERSION >= 13000
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus*, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return touch();
}
#else
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus*, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, size_t*) {
  return touch();
}
#endif
cudaError_t cudaEventCreateWithFlags(cudaEvent_t*, unsigned) { return touch(); }
cudaError_t cudaEventDestroy(cudaEvent_t) { return touch(); }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return touch(); }
cudaError_t cudaEventQuery(cudaEvent_t) { return touch(); }
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return touch();
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  ++cluster->launches;
  cluster->early_launches += static_cast<int>(config->numAttrs);
  return touch();
}
// What <<<>>> calls. A failure has it skip the launch.
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, void*) { return 1; }

// The driver. An allocation's handle is its GPU, which a descriptor holds as its file's size.

CUresult cuGetErrorString(CUresult, const char** text) {
  return *text = "operation not permitted", CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxGetState(CUdevice gpu, unsigned*, int* is_active) {
  const std::scoped_lock lock(cluster->mutex);
  return *is_active = cluster->contexts.contains(gpu), CUDA_SUCCESS;
}
CUresult cuCtxSetCurrent(CUcontext) { return device = 0, CUDA_SUCCESS; }
CUresult cuMemGetAllocationGranularity(size_t* grain, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return *grain = 2 << 20, CUDA_SUCCESS;
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t,
                     const CUmemAllocationProp* properties, unsigned long long) {
  *handle = properties->location.id;
  const bool by_fabric = properties->requestedHandleTypes == CU_MEM_HANDLE_TYPE_FABRIC;
  return by_fabric && !cluster->has_fabric ? CUDA_ERROR_NOT_PERMITTED : CUDA_SUCCESS;
}
CUresult cuMemExportToShareableHandle(void* shared, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long) {
  int& word = *static_cast<int*>(shared) = static_cast<int>(handle);
  if (type == CU_MEM_HANDLE_TYPE_FABRIC) return CUDA_SUCCESS;
  word = memfd_create("fake", MFD_CLOEXEC);
  return ftruncate(word, static_cast<off_t>(handle)) == 0 ? CUDA_SUCCESS : CUDA_ERROR_UNKNOWN;
}
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle*, void* shared,
                                        CUmemAllocationHandleType type) {
  const bool by_fabric = type == CU_MEM_HANDLE_TYPE_FABRIC;
  const int descriptor = static_cast<int>(std::bit_cast<std::intptr_t>(shared));
  const int owner =
      by_fabric ? *static_cast<int*>(shared) : static_cast<int>(lseek(descriptor, 0, SEEK_END));
  return cluster->imports(device, owner, by_fabric) ? CUDA_SUCCESS : CUDA_ERROR_NOT_PERMITTED;
}
CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t, CUdeviceptr,
                             unsigned long long) {
  return allocate(reinterpret_cast<void**>(address), size), CUDA_SUCCESS;
}
CUresult cuMemAddressFree(CUdeviceptr address, size_t) {
  return std::free(std::bit_cast<void*>(address)), CUDA_SUCCESS;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle) { return CUDA_SUCCESS; }
CUresult cuMemMap(CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long) {
  return CUDA_SUCCESS;
}
CUresult cuMemUnmap(CUdeviceptr, size_t) { return CUDA_SUCCESS; }
CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) {
  return CUDA_SUCCESS;
}

// NVML.

int nvmlInit_v2() { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char* id, void** handle) {
  return *handle = std::bit_cast<void*>(std::intptr_t{std::atoi(id) + 1}), 0;
}
int nvmlDeviceGetP2PStatus(void* from, void* to, int capability, int* status) {
  constexpr int kAtomics = 3;
  return *status = capability == kAtomics && !cluster->has_atomics(gpu_of(from), gpu_of(to)), 0;
}
int nvmlDeviceGetGpuFabricInfoV(void*, void*) { return 0; }

// NCCL.

const char* ncclGetErrorString(ncclResult_t) { return "a fake error"; }
ncclResult_t ncclGetUniqueId(ncclUniqueId*) { return ncclSuccess; }
ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int, ncclUniqueId, int,
                                    ncclConfig_t* config) {
  ++cluster->communicators;
  cluster->blocking_communicators +=
      config == nullptr || config->blocking != 0 || config->splitShare != 0;
  *made = new ncclComm{3};
  return touch(), ncclInProgress;
}
ncclResult_t ncclCommInitRank(ncclComm_t* made, int ranks, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(made, ranks, id, rank, nullptr), ncclSuccess;
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* state) {
  const bool is_busy = !cluster->nccl_connects || communicator->polls_left > 0;
  communicator->polls_left -= is_busy;
  return *state = is_busy ? ncclInProgress : ncclSuccess, ncclSuccess;
}
ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  delete communicator;
  return ++cluster->ended, touch(), ncclSuccess;
}
ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  return ++cluster->aborts, ncclCommDestroy(communicator);
}
ncclResult_t ncclGroupStart() { return ncclSuccess; }
ncclResult_t ncclSend(const void*, size_t count, ncclDataType_t, int, ncclComm_t, cudaStream_t) {
  return latest_message_bytes = count, ncclSuccess;
}
ncclResult_t ncclRecv(void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) {
  return ncclSuccess;
}
ncclResult_t ncclGroupEnd() {
  ++cluster->nccl_batches;
  cluster->commit_flags += latest_message_bytes == sizeof(std::uint64_t);
  return ncclInProgress;
}
}
// NOLINTEND
