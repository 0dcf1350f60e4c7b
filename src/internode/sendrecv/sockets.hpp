// TCP connections between the hosts of neighbouring ranks. Waiting on them holds no SM.
#pragma once

#include <memory>

#include "fanfold/bootstrap.hpp"
#include "internode/sendrecv/link.hpp"

namespace fanfold::net {

/// Collective. Ranks that are all on one host use its loopback, and others NCCL_SOCKET_IFNAME.
std::shared_ptr<Transport> connect_by_sockets(const Bootstrap& bootstrap, const Topology& topology,
                                              Clock::duration patience);

}  // namespace fanfold::net
