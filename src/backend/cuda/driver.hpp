// The calls of CUDA's driver that its runtime has no equivalent of.
#pragma once

#include <cuda.h>

#include "backend/cuda/library.hpp"

namespace fanfold::gpu {

struct Driver {
  Library library{"libcuda.so.1", "fanfold needs the CUDA driver"};
  decltype(&cuGetErrorString) error_string = library["cuGetErrorString"];
  decltype(&cuDevicePrimaryCtxGetState) context_state = library["cuDevicePrimaryCtxGetState"];
  decltype(&cuCtxSetCurrent) set_context = library["cuCtxSetCurrent"];
  decltype(&cuMemGetAllocationGranularity) granularity = library["cuMemGetAllocationGranularity"];
  decltype(&cuMemCreate) create = library["cuMemCreate"];
  decltype(&cuMemRelease) release = library["cuMemRelease"];
  decltype(&cuMemExportToShareableHandle) export_handle = library["cuMemExportToShareableHandle"];
  decltype(&cuMemImportFromShareableHandle) import_handle =
      library["cuMemImportFromShareableHandle"];
  decltype(&cuMemAddressReserve) reserve = library["cuMemAddressReserve"];
  decltype(&cuMemAddressFree) free_addresses = library["cuMemAddressFree"];
  decltype(&cuMemMap) map = library["cuMemMap"];
  decltype(&cuMemUnmap) unmap = library["cuMemUnmap"];
  decltype(&cuMemSetAccess) set_access = library["cuMemSetAccess"];
};

inline const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

}  // namespace fanfold::gpu
