#include "host/platform.hpp"

#include <algorithm>

#include "backend/cpu/backend.hpp"
#include "backend/cuda/backend.hpp"
#include "fanfold/errors.hpp"
#include "fanfold/shared_memory.hpp"
#include "host/checks.hpp"
#include "host/tuning.hpp"
#include "internode/sendrecv/nccl_link.hpp"
#include "internode/sendrecv/sockets.hpp"
#include "memory/gpu_memory.hpp"
#include "memory/host_memory.hpp"

namespace fanfold {
namespace {

constexpr bool kWithCuda = FANFOLD_WITH_CUDA != 0;

/// For what remains of a call on a GPU once `if constexpr (kWithCuda)` has left its branch out.
void require_cpu(std::optional<int> gpu) {
  if (!gpu) return;
  throw Error("this build of fanfold has no CUDA support; reinstall it with nvcc on the PATH");
}

/// Connecting takes seconds even when all is well, so a short timeout does not bind it.
net::Clock::duration time_to_connect(const GroupOptions& options) {
  const net::Clock::duration least =
      options.overrides != nullptr ? options.overrides->least_time_to_connect : kLeastTimeToConnect;
  return std::max(least, std::chrono::duration_cast<net::Clock::duration>(options.timeout));
}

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
  std::shared_ptr<Transport> transport = options.transport;
  if (options.gpu || !transport) {
    transport = net::connect_by_sockets(bootstrap, topology, time_to_connect(options));
  }
  const auto hosts = net::link_over(transport, topology, status, options);
  if constexpr (kWithCuda) {
    if (options.gpu)
      return {hosts,
              net::connect_by_nccl(bootstrap, topology, status, options, time_to_connect(options))};
  }
  return {hosts, hosts};
}

gpu::Identity identify_gpu(int gpu, [[maybe_unused]] bool with_fabric) {
  if constexpr (kWithCuda) return gpu::identity_of(gpu, with_fabric);
  require_cpu(gpu);
  return {};
}

bool gpus_reach([[maybe_unused]] const gpu::Identity& mine,
                [[maybe_unused]] const gpu::Identity& theirs, [[maybe_unused]] bool on_same_host) {
  if constexpr (kWithCuda) return gpu::reaches(mine, theirs, on_same_host);
  return false;
}

bool can_share(int gpu, int other_gpu) {
  return gpus_reach(identify_gpu(gpu, false), identify_gpu(other_gpu, false), true);
}

SharedMemory share_memory(const Bootstrap& bootstrap, int domain_size, std::optional<int> gpu,
                          std::int64_t num_bytes) {
  const Topology topology{bootstrap.rank, bootstrap.num_ranks, domain_size};
  check_topology(topology);
  SharedMemory memory{};
  if constexpr (kWithCuda) {
    if (gpu) memory = gpu::share_memory(bootstrap, topology, *gpu, num_bytes);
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
