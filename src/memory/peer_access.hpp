// Which GPUs can use each other's windows.
#pragma once

#include <array>
#include <cstdint>

namespace fanfold::gpu {

struct Identity {
  std::array<char, 16> uuid;
  std::array<char, 32> bus_id;
  /// The NVLink fabric that the process can share memory over. All zero if there is none.
  std::array<unsigned char, 16> cluster;
  std::uint32_t clique;
  /// How many GPUs the process can see.
  int num_visible;
};

/// Finding the fabric takes an allocation and NVML.
Identity identity_of(int device, bool with_fabric);

/// Signals need native atomics as well as access: without them even a plain store may tear.
bool reaches(const Identity& mine, const Identity& theirs, bool on_same_host);

}  // namespace fanfold::gpu
