#include "host/domains.hpp"

#include <algorithm>
#include <set>

#include "common/set_up.hpp"
#include "common/text.hpp"
#include "fanfold/shared_memory.hpp"
#include "host/platform.hpp"
#include "memory/host.hpp"

namespace fanfold {
namespace {

struct Whereabouts {
  cpu::Host host;
  gpu::Identity gpu;
};

std::vector<Whereabouts> locate_ranks(const Bootstrap& bootstrap, std::optional<int> gpu,
                                      bool with_fabric) {
  Whereabouts mine{};
  bootstrap.attempt([&] {
    mine.host = cpu::this_host();
    if (gpu) mine.gpu = identify_gpu(*gpu, with_fabric);
  });
  return bootstrap.gather(mine);
}

/// Why the driver says that this rank cannot share memory with all of its domain, if it does.
std::string obstacle_in(const Topology& topology, std::span<const Whereabouts> all, bool on_gpu) {
  const Whereabouts& mine = all[topology.rank];
  for (int place = 0; place < topology.domain_size; ++place) {
    const int peer = topology.first_in_domain() + place;
    const bool on_same_host = mine.host == all[peer].host;
    if (on_gpu ? gpus_reach(mine.gpu, all[peer].gpu, on_same_host) : on_same_host) continue;
    const char* why = on_gpu ? "are on different hosts, with no NVLink fabric that they may use"
                             : "are on different hosts";
    if (on_same_host) why = "have no peer access with native atomics";
    return concat("ranks ", topology.rank, " and ", peer, " ", why);
  }
  return "";
}

}  // namespace

Domains find_domains(const Bootstrap& bootstrap, std::optional<int> gpu) {
  const std::vector<Whereabouts> all = locate_ranks(bootstrap, gpu, true);
  Domains found{1, "all ranks can share memory", ""};
  if (bootstrap.num_ranks > kMaxRanks) {
    found.reason = concat("domains are equal, and have at most ", kMaxRanks, " ranks");
  }
  std::string failure;
  for (int size = std::min(bootstrap.num_ranks, kMaxRanks); size > 1; --size) {
    if (bootstrap.num_ranks % size != 0) continue;
    std::string obstacle;
    bootstrap.attempt([&] {
      obstacle = obstacle_in({bootstrap.rank, bootstrap.num_ranks, size}, all, gpu.has_value());
    });
    obstacle = first_complaint(bootstrap, obstacle);
    if (obstacle.empty()) {
      // What the driver allows can still fail, as between IMEX channels or cgroups.
      obstacle = failure_of(bootstrap, [&](const Bootstrap& trying) {
        found.warning = share_memory(trying, size, gpu, 1).warning;
      });
      if (failure.empty()) failure = obstacle;
    }
    if (obstacle.empty()) {
      found.size = size;
      break;
    }
    found.reason = obstacle;
  }
  if (failure.empty()) return found;
  found.reason = failure;
  found.warning =
      concat("the domains have ", found.size, found.size == 1 ? " rank" : " ranks",
             " and the network joins them, since larger ones could not share memory: ", failure);
  return found;
}

int find_domain_size(const Bootstrap& bootstrap, std::optional<int> gpu) {
  return find_domains(bootstrap, gpu).size;
}

std::string check_gpu_use(const Bootstrap& bootstrap, std::optional<int> gpu) {
  if (!gpu) return "";
  const std::vector<Whereabouts> all = locate_ranks(bootstrap, gpu, false);
  const Whereabouts& mine = all[bootstrap.rank];
  std::set<decltype(mine.gpu.uuid)> used;
  int sharers = 0;
  for (const Whereabouts& theirs : all) {
    if (theirs.host.boot_id == mine.host.boot_id) used.insert(theirs.gpu.uuid);
    sharers += theirs.gpu.uuid == mine.gpu.uuid ? 1 : 0;
  }
  std::string warning;
  if (sharers > 1 && std::ssize(used) < mine.gpu.num_visible) {
    warning =
        concat(sharers, " ranks take turns on GPU ", *gpu, " of the ", mine.gpu.num_visible,
               " that rank ", bootstrap.rank,
               " can see, while another has no rank. Choose each process's GPU first, as with "
               "torch.cuda.set_device(int(os.environ[\"LOCAL_RANK\"]))");
  }
  return first_complaint(bootstrap, warning);
}

}  // namespace fanfold
