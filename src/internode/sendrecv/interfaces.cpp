#include "internode/sendrecv/interfaces.hpp"

#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <ranges>
#include <vector>

#include "common/text.hpp"
#include "fanfold/errors.hpp"
#include "memory/descriptors.hpp"

namespace fanfold::net {

bool is_selected(std::string_view name, std::string_view rule) {
  const bool excludes = rule.starts_with('^');
  if (excludes) rule.remove_prefix(1);
  const bool is_exact = rule.starts_with('=');
  if (is_exact) rule.remove_prefix(1);
  return excludes != std::ranges::any_of(std::views::split(rule, ','), [&](const auto& part) {
           const std::string_view wanted(part.begin(), part.end());
           return !wanted.empty() && (is_exact ? name == wanted : name.starts_with(wanted));
         });
}

SocketAddress choose_address(std::string_view rule) {
  ifaddrs* first = nullptr;
  cpu::check_system(getifaddrs(&first) == 0, "list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, freeifaddrs);
  std::vector<std::string_view> rules{rule};
  if (rule.empty()) rules = {"ib", "^docker,lo,virbr", "docker", "lo", "virbr"};
  for (const std::string_view each : rules) {
    for (const int family : {AF_INET, AF_INET6}) {
      for (const ifaddrs* at = first; at != nullptr; at = at->ifa_next) {
        if (at->ifa_addr == nullptr || at->ifa_addr->sa_family != family ||
            (at->ifa_flags & IFF_RUNNING) == 0 || !is_selected(at->ifa_name, each)) {
          continue;
        }
        SocketAddress address{};
        std::memcpy(&address, at->ifa_addr,
                    family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
        return address;
      }
    }
  }
  throw Error(
      concat("no running network interface has an address and matches NCCL_SOCKET_IFNAME=", rule));
}

}  // namespace fanfold::net
