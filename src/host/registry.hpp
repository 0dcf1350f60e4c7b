// The memory of one rank that its peers can read in place.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <span>
#include <vector>

#include "protocol/core/window.hpp"

namespace fanfold {

/// Guarded, since a garbage collector may remove memory from any thread.
class Registry {
 public:
  void add(int rank, std::span<void* const> addresses, std::int64_t num_bytes) {
    const std::scoped_lock lock(mutex_);
    regions_[static_cast<const std::byte*>(addresses[rank])] = {
        num_bytes, {addresses.begin(), addresses.end()}};
  }

  void remove(const void* address) {
    const std::scoped_lock lock(mutex_);
    regions_.erase(static_cast<const std::byte*>(address));
  }

  /// If the bytes are all registered, gives each rank's address of them and returns true.
  bool translate(const std::byte* begin, std::int64_t num_bytes,
                 protocol::PerRank<const std::byte*>& addresses) const {
    const std::scoped_lock lock(mutex_);
    auto found = regions_.upper_bound(begin);
    if (found == regions_.begin()) return false;
    const auto& [base, region] = *--found;
    const auto offset = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(begin) -
                                                  reinterpret_cast<std::uintptr_t>(base));
    if (offset + num_bytes > region.num_bytes) return false;
    for (std::size_t rank = 0; rank < region.addresses.size(); ++rank) {
      addresses[rank] = static_cast<const std::byte*>(region.addresses[rank]) + offset;
    }
    return true;
  }

 private:
  struct Region {
    std::int64_t num_bytes;
    std::vector<void*> addresses;
  };

  mutable std::mutex mutex_;
  std::map<const std::byte*, Region> regions_;
};

}  // namespace fanfold
