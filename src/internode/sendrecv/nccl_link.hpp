// The link that carries the rows of a group on GPUs.
#pragma once

#include "fanfold/bootstrap.hpp"
#include "internode/sendrecv/link.hpp"

namespace fanfold::net {

/// Collective. Every connection is made now, so that a graph can capture the first call.
std::shared_ptr<Link> connect_by_nccl(const Bootstrap& bootstrap, const Topology& topology,
                                      protocol::Status& status, const GroupOptions& options,
                                      Clock::duration patience);

}  // namespace fanfold::net
