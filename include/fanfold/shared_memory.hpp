// Finding a group's domains, and memory that the processes of a domain share.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fanfold/bootstrap.hpp"

namespace fanfold {

struct Domains {
  int size;
  /// Why they are no larger.
  std::string reason;
  /// Set if a way of sharing that should have worked has failed.
  std::string warning;
};

/// The largest domains whose ranks can map each other's memory: that of the GPU `gpu`, or else the
/// host's. It tries them, with a small allocation. Collective.
Domains find_domains(const Bootstrap& bootstrap, std::optional<int> gpu);
/// Their size.
int find_domain_size(const Bootstrap& bootstrap, std::optional<int> gpu);

/// Whether ranks on two GPUs of this process could be in one domain.
bool can_share(int gpu, int other_gpu);

struct SharedMemory {
  /// This process's view of each rank's memory, by its place in the domain.
  std::vector<std::shared_ptr<void>> views;
  /// This rank's, among the views.
  void* mine;
  /// Each of those ranks' address of this rank's memory, as Group::register_memory takes them.
  std::vector<void*> addresses;
  /// Set if fabric handles have failed.
  std::string warning;
};

/// Gives each rank `num_bytes`, which the ranks of its domain can reach. Collective; sizes may
/// differ.
///
/// The memory has no name, so it ends with its last view, however the processes end, and nobody
/// else can open it, nor a forked child. GPU memory goes by fabric handle where that works, else by
/// file descriptor.
SharedMemory share_memory(const Bootstrap& bootstrap, int domain_size, std::optional<int> gpu,
                          std::int64_t num_bytes);

}  // namespace fanfold
