// The links of a group on GPUs.
#pragma once

#include "fanfold/bootstrap.hpp"
#include "net/link.hpp"

namespace fanfold::net {

/// Collective. Every connection is made now, since NCCL would wait for it without a deadline.
Links connect_by_nccl(const Bootstrap& bootstrap, const Topology& topology,
                      protocol::Status& status, const GroupOptions& options);

}  // namespace fanfold::net
