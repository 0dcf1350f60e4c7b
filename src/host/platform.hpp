// The choice between the back ends, and the one place that knows whether the build has CUDA.
#pragma once

#include <memory>
#include <vector>

#include "backend/backend.hpp"
#include "internode/sendrecv/link.hpp"
#include "memory/peer_access.hpp"

namespace fanfold {

using Backends = std::vector<std::unique_ptr<protocol::Backend>>;

/// One for each of the ranks that this process runs.
Backends make_backends(int count, const GroupOptions& options);

/// Collective.
net::Links connect_domains(const Bootstrap& bootstrap, const Topology& topology,
                           protocol::Status& status, const GroupOptions& options);

// As in memory/peer_access.hpp.
gpu::Identity identify_gpu(int gpu, bool with_fabric);
bool gpus_reach(const gpu::Identity& mine, const gpu::Identity& theirs, bool on_same_host);

}  // namespace fanfold
