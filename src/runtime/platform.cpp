#include "runtime/platform.hpp"

#include <algorithm>
#include <bitset>

#include "cpu/backend.hpp"
#include "cpu/sharing.hpp"
#include "cuda/backend.hpp"
#include "cuda/reach.hpp"
#include "cuda/sharing.hpp"
#include "fanfold/errors.hpp"
#include "fanfold/shared_memory.hpp"
#include "net/nccl_links.hpp"
#include "runtime/checks.hpp"
#include "runtime/tuning.hpp"

namespace fanfold {
namespace {

constexpr bool kWithCuda = FANFOLD_WITH_CUDA != 0;

/// For what remains of a call on a GPU once `if constexpr (kWithCuda)` has left its branch out.
void require_cpu(std::optional<int> gpu) {
  if (!gpu) return;
  throw Error("this build of fanfold has no CUDA support; reinstall it with nvcc on the PATH");
}

struct Whereabouts {
  cpu::Host host;
  gpu::Identity gpu;
};

}  // namespace

Backends make_backends(int count, const GroupOptions& options) {
  if constexpr (kWithCuda) {
    if (options.gpu) return gpu::make_backends(count, options);
  }
  require_cpu(options.gpu);
  const bool is_custom = options.overrides != nullptr && options.overrides->make_backend;
  Backends backends;
  for (int rank = 0; rank < count; ++rank) {
    backends.push_back(is_custom ? options.overrides->make_backend(rank)
                                 : std::make_unique<cpu::Backend>(options));
  }
  return backends;
}

net::Links connect_domains(const Bootstrap& bootstrap, const Topology& topology,
                           protocol::Status& status, const GroupOptions& options) {
  if constexpr (kWithCuda) {
    if (options.gpu) return net::connect_by_nccl(bootstrap, topology, status, options);
  }
  const auto link = net::link_over(options.transport, topology, status, options);
  return {link, cpu::allocate_lines, link};
}

int find_domain_size(const Bootstrap& bootstrap, std::optional<int> gpu) {
  Whereabouts mine{};
  bootstrap.attempt([&] {
    mine.host = cpu::this_host();
    if constexpr (kWithCuda) {
      if (gpu) return void(mine.gpu = gpu::identity_of(*gpu));
    }
    require_cpu(gpu);
  });
  const std::vector<Whereabouts> all = bootstrap.gather(mine);
  const auto is_in_reach = [&](const Whereabouts& theirs) {
    if constexpr (kWithCuda) {
      if (gpu) return gpu::reaches(mine.gpu, theirs.gpu, mine.host == theirs.host);
    }
    return mine.host == theirs.host;
  };

  using Sizes = std::bitset<kMaxRanks + 1>;
  Sizes sizes;
  bootstrap.attempt([&] {
    for (int size = 1; size <= kMaxRanks; ++size) {
      const Topology topology{bootstrap.rank, bootstrap.num_ranks, size};
      sizes[size] = bootstrap.num_ranks % size == 0 &&
                    std::ranges::all_of(std::span(all).subspan(topology.first_in_domain(), size),
                                        is_in_reach);
    }
  });
  for (const Sizes& theirs : bootstrap.gather(sizes)) sizes &= theirs;
  int size = kMaxRanks;
  while (size > 1 && !sizes[size]) --size;
  return size;
}

bool can_share(int gpu, int other_gpu) {
  if constexpr (kWithCuda)
    return gpu::reaches(gpu::identity_of(gpu), gpu::identity_of(other_gpu), true);
  require_cpu(std::max(gpu, other_gpu));
  return false;
}

SharedMemory share_memory(const Bootstrap& bootstrap, int domain_size, std::optional<int> gpu,
                          std::int64_t num_bytes) {
  const Topology topology{bootstrap.rank, bootstrap.num_ranks, domain_size};
  check_topology(topology);
  SharedMemory memory{};
  if constexpr (kWithCuda) {
    if (gpu) memory.views = gpu::share_memory(bootstrap, topology, *gpu, num_bytes);
  }
  if (memory.views.empty()) {
    require_cpu(gpu);
    memory.views = cpu::share_memory(bootstrap, topology, num_bytes);
  }
  memory.mine = memory.views[topology.place()].get();

  protocol::PerRank<void*> seen{};
  std::ranges::transform(memory.views, seen.begin(), &std::shared_ptr<void>::get);
  const auto tables = bootstrap.gather(seen);
  for (int place = 0; place < domain_size; ++place) {
    memory.addresses.push_back(tables[topology.first_in_domain() + place].at(topology.place()));
  }
  return memory;
}

}  // namespace fanfold
