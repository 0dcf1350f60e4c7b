#include "memory/peer_access.hpp"

#include <algorithm>

#include "backend/cuda/library.hpp"
#include "backend/cuda/runtime.hpp"
#include "memory/gpu_memory.hpp"

namespace fanfold::gpu {
namespace {

/// The part of nvml.h that is used. Unlike CUDA, NVML also sees the GPUs that CUDA_VISIBLE_DEVICES
/// hides from a process, and launchers often give each process only its own.
struct Nvml {
  enum Capability : int { kRead = 0, kWrite = 1, kAtomics = 3 };
  struct FabricInfo {
    std::uint32_t version = sizeof(FabricInfo) | 2U << 24;
    std::array<unsigned char, 16> cluster{};
    int status = 0;
    std::uint32_t clique = 0;
    unsigned char state = 0;
    std::uint32_t health = 0;
  };
  static constexpr int kOk = 0;
  static constexpr int kFabricReady = 3;

  Library library{"libnvidia-ml.so.1",
                  "finding domains needs the driver's NVML; or set domain_size"};
  Function<int()> init = library["nvmlInit_v2"];
  Function<int(const char*, void**)> find = library["nvmlDeviceGetHandleByPciBusId_v2"];
  Function<int(void*, void*, Capability, int*)> peer_status = library["nvmlDeviceGetP2PStatus"];
  /// Since driver 550.
  Function<int(void*, FabricInfo*)> fabric_info = library.if_any("nvmlDeviceGetGpuFabricInfoV");
  bool is_ready = init() == kOk;

  /// Null if the GPU is not this process's to see.
  [[nodiscard]] void* handle_of(const Identity& identity) const {
    void* handle = nullptr;
    return is_ready && find(identity.bus_id.data(), &handle) == kOk ? handle : nullptr;
  }
};

const Nvml& nvml() {
  static const Nvml loaded;
  return loaded;
}

}  // namespace

Identity identity_of(int device, bool with_fabric) {
  const DeviceGuard guard(device);
  Identity identity{};
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "query the GPU");
  std::ranges::copy(properties.uuid.bytes, identity.uuid.begin());
  check(cudaDeviceGetPCIBusId(identity.bus_id.data(), identity.bus_id.size(), device),
        "query the GPU");
  check(cudaGetDeviceCount(&identity.num_visible), "count the GPUs");
  if (!with_fabric || !exports_to_fabric(device) || nvml().fabric_info == nullptr) return identity;
  Nvml::FabricInfo fabric;
  void* handle = nvml().handle_of(identity);
  if (handle != nullptr && nvml().fabric_info(handle, &fabric) == Nvml::kOk &&
      fabric.state == Nvml::kFabricReady && fabric.status == Nvml::kOk) {
    identity.cluster = fabric.cluster;
    identity.clique = fabric.clique;
  }
  return identity;
}

bool reaches(const Identity& mine, const Identity& theirs, bool on_same_host) {
  const bool has_fabric = mine.cluster != decltype(mine.cluster){};
  if (has_fabric && mine.cluster == theirs.cluster && mine.clique == theirs.clique) return true;
  if (!on_same_host) return false;
  if (mine.uuid == theirs.uuid) return true;
  void* from = nvml().handle_of(mine);
  void* to = nvml().handle_of(theirs);
  return from != nullptr && to != nullptr &&
         std::ranges::all_of(std::array{Nvml::kRead, Nvml::kWrite, Nvml::kAtomics},
                             [&](auto asked) {
                               int status = -1;
                               return nvml().peer_status(from, to, asked, &status) == Nvml::kOk &&
                                      status == Nvml::kOk;
                             });
}

}  // namespace fanfold::gpu
