#include "memory/gpu_memory.hpp"

#include <algorithm>
#include <bit>
#include <optional>

#include "backend/cuda/runtime.hpp"
#include "common/portable.hpp"
#include "common/set_up.hpp"
#include "memory/descriptors.hpp"

namespace fanfold::gpu {
namespace {

void check(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return;
  const char* text = "unknown error";
  driver().error_string(result, &text);
  throw Error(std::string("CUDA failed to ") + action + ": " + text);
}

/// Physical memory, which lasts while any process holds or maps it.
class Allocation {
 public:
  Allocation(int device, CUmemAllocationHandleType type, std::int64_t num_bytes) : type_(type) {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = type;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device};
    std::size_t grain = 0;
    check(driver().granularity(&grain, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
          "size shared GPU memory");
    num_bytes_ = protocol::round_up<std::size_t>(std::max<std::int64_t>(num_bytes, 1), grain);
    check(driver().create(&handle_, num_bytes_, &properties, 0), "allocate shared GPU memory");
  }
  /// `shared` is a file descriptor, or points to a fabric handle.
  Allocation(void* shared, CUmemAllocationHandleType type, std::size_t num_bytes)
      : type_(type), num_bytes_(num_bytes) {
    check(driver().import_handle(&handle_, shared, type), "import a peer's GPU memory");
  }
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation() { release_(handle_); }

  [[nodiscard]] std::size_t num_bytes() const { return num_bytes_; }

  template <class Shared>
  [[nodiscard]] Shared exported() const {
    Shared shared{};
    check(driver().export_handle(&shared, handle_, type_, 0), "export GPU memory");
    return shared;
  }

  [[nodiscard]] std::shared_ptr<void> map(int device) const {
    CUdeviceptr address = 0;
    check(driver().reserve(&address, num_bytes_, 0, 0, 0), "reserve GPU addresses");
    std::shared_ptr<void> view(std::bit_cast<void*>(address), [=, size = num_bytes_](void*) {
      // Unlike cudaFree, unmapping does not wait for the kernels that use the memory.
      clean_up(device, [&] {
        cudaDeviceSynchronize();
        driver().unmap(address, size);
        driver().free_addresses(address, size);
      });
    });
    check(driver().map(address, num_bytes_, 0, handle_, 0), "map GPU memory");
    const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, device},
                                 CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    check(driver().set_access(address, num_bytes_, &access, 1), "reach a peer's GPU memory");
    return view;
  }

 private:
  decltype(&cuMemRelease) release_ = driver().release;
  CUmemAllocationHandleType type_;
  std::size_t num_bytes_ = 0;
  CUmemGenericAllocationHandle handle_ = 0;
};

using Views = std::vector<std::shared_ptr<void>>;

struct Offer {
  CUmemFabricHandle fabric;
  std::size_t num_bytes;
};

Views share_as(CUmemAllocationHandleType type, const Bootstrap& bootstrap, const Topology& topology,
               int device, std::int64_t num_bytes) {
  const bool by_fabric = type == CU_MEM_HANDLE_TYPE_FABRIC;
  std::optional<Allocation> mine;
  cpu::File file;
  Offer offer{};
  bootstrap.attempt([&] {
    offer.num_bytes = mine.emplace(device, type, num_bytes).num_bytes();
    if (by_fabric) offer.fabric = mine->exported<CUmemFabricHandle>();
    if (!by_fabric) file = cpu::File(mine->exported<int>());
  });
  std::vector<Offer> offers = bootstrap.gather(offer);
  const std::vector<cpu::File> files = cpu::pass_around(bootstrap, topology, file);

  Views views;
  // Also keeps each allocation until all peers have imported it.
  bootstrap.attempt([&] {
    for (int place = 0; place < topology.domain_size; ++place) {
      Offer& theirs = offers[topology.first_in_domain() + place];
      void* shared = by_fabric ? &theirs.fabric
                               : std::bit_cast<void*>(std::intptr_t{files[place].descriptor()});
      views.push_back(place == topology.place()
                          ? mine.value().map(device)
                          : Allocation(shared, type, theirs.num_bytes).map(device));
    }
  });
  return views;
}

}  // namespace

bool exports_to_fabric(int device) {
  const DeviceGuard guard(device);
  gpu::check(cudaSetDevice(device), "start the GPU");
  return ignoring_errors([&] {
    std::ignore = Allocation(device, CU_MEM_HANDLE_TYPE_FABRIC, 1).exported<CUmemFabricHandle>();
  });
}

SharedMemory share_memory(const Bootstrap& bootstrap, const Topology& topology, int device,
                          std::int64_t num_bytes) {
  const DeviceGuard guard(device);
  const std::vector<char> exports = bootstrap.gather(static_cast<char>(exports_to_fabric(device)));
  const auto in_domain =
      std::span(exports).subspan(topology.first_in_domain(), topology.domain_size);
  SharedMemory memory{};
  const auto share = [&](const Bootstrap& over, bool by_fabric) {
    memory.views =
        share_as(by_fabric ? CU_MEM_HANDLE_TYPE_FABRIC : CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                 over, topology, device, num_bytes);
  };
  if (std::ranges::count(exports, 1) == 0) return share(bootstrap, false), memory;

  const std::string by_fabric = failure_of(bootstrap, [&](const Bootstrap& trying) {
    share(trying, std::ranges::count(in_domain, 0) == 0);
  });
  if (by_fabric.empty()) return memory;
  const std::string by_descriptor =
      failure_of(bootstrap, [&](const Bootstrap& trying) { share(trying, false); });
  if (!by_descriptor.empty()) {
    throw Error("with fabric handles, " + by_fabric + "; with file descriptors, " + by_descriptor);
  }
  memory.warning =
      "GPU memory is shared by file descriptors, as fabric handles failed: " + by_fabric;
  return memory;
}

}  // namespace fanfold::gpu
