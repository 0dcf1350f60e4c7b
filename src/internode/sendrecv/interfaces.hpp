// Choosing the network interface on which a rank's host listens, as NCCL does for its own sockets.
#pragma once

#include <netinet/in.h>

#include <string_view>

namespace fanfold::net {

union SocketAddress {
  sockaddr_in6 v6;
  sockaddr_in v4;
  sockaddr any;
};

/// `rule` is as NCCL_SOCKET_IFNAME: prefixes between commas, with = in front for whole names, and ^
/// in front of all to leave them out.
bool is_selected(std::string_view name, std::string_view rule);

/// With port 0. An empty rule prefers InfiniBand, and takes bridges and the loopback last.
SocketAddress choose_address(std::string_view rule);

}  // namespace fanfold::net
