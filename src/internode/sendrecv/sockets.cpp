#include "internode/sendrecv/sockets.hpp"

#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <deque>
#include <list>
#include <map>

#include "common/text.hpp"
#include "fanfold/errors.hpp"
#include "internode/sendrecv/interfaces.hpp"
#include "memory/host.hpp"

namespace fanfold::net {
namespace {

using cpu::check_system;
using cpu::File;
using Sockets = std::map<int, File>;

constexpr int kBrieflyMs = 10;
constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

bool would_block() { return errno == EAGAIN || errno == EINTR; }

class SocketTransport final : public Transport {
 public:
  explicit SocketTransport(Sockets sockets) {
    for (auto& [rank, socket] : sockets) peers_[rank].socket = std::move(socket);
  }

  void start(std::span<const Message> sends, std::span<const Message> receives) override {
    const std::uint64_t batch = num_started_++;
    const auto whole = [batch](const Message& message) {
      auto* data = static_cast<std::byte*>(message.data);
      return Rest{{data, data + message.num_bytes}, batch};
    };
    for (const Message& message : sends) peers_.at(message.peer).sends.push_back(whole(message));
    for (const Message& message : receives)
      peers_.at(message.peer).receives.push_back(whole(message));
    for (auto& [rank, peer] : peers_) peer.write();
  }

  Progress wait_briefly() override {
    std::vector<pollfd> awaited;
    bool is_done = true;
    bool is_broken = false;
    for (auto& [rank, peer] : peers_) {
      peer.write();
      peer.read();
      is_done &= !peer.owes(num_done_);
      is_broken |= peer.is_closed && peer.owes(num_done_);
      const int events = (peer.sends.empty() ? 0 : POLLOUT) | (peer.receives.empty() ? 0 : POLLIN);
      if (events == 0 || peer.is_closed) continue;
      awaited.push_back({peer.socket.descriptor(), static_cast<short>(events), 0});
    }
    if (is_broken) return Progress::kBroken;
    if (is_done) return ++num_done_, Progress::kDone;
    poll(awaited.data(), awaited.size(), kBrieflyMs);
    return Progress::kPending;
  }

  bool has_lost(int peer) override {
    pollfd state{peers_.at(peer).socket.descriptor(), POLLRDHUP, 0};
    return poll(&state, 1, 0) > 0;
  }

  /// Closing would not tell the peers while a forked child has the descriptors.
  void abort() override {
    for (auto& [rank, peer] : peers_) shutdown(peer.socket.descriptor(), SHUT_RDWR);
  }

 private:
  struct Rest {
    std::span<std::byte> bytes;
    std::uint64_t batch;
  };

  struct Peer {
    File socket;
    std::deque<Rest> sends;
    std::deque<Rest> receives;
    bool is_closed = false;

    [[nodiscard]] bool owes(std::uint64_t batch) const {
      return (!sends.empty() && sends.front().batch == batch) ||
             (!receives.empty() && receives.front().batch == batch);
    }
    void write() { advance(sends, send); }
    void read() { advance(receives, recv); }

    template <class Move>
    void advance(std::deque<Rest>& queue, Move move) {
      while (!queue.empty()) {
        std::span<std::byte>& bytes = queue.front().bytes;
        const ssize_t moved = move(socket.descriptor(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
        is_closed |= moved == 0 || (moved < 0 && !would_block());
        if (moved <= 0) return;
        bytes = bytes.subspan(moved);
        if (bytes.empty()) queue.pop_front();
      }
    }
  };

  std::map<int, Peer> peers_;
  std::uint64_t num_started_ = 0;
  std::uint64_t num_done_ = 0;
};

struct Listing {
  SocketAddress address;
  cpu::Secret secret;
};

/// The first bytes on a connection.
struct Greeting {
  cpu::Secret secret;
  std::int64_t rank;
};

File listen_at(SocketAddress& address) {
  File file(socket(address.any.sa_family, SOCK_STREAM | kSocketFlags, 0));
  socklen_t length = sizeof(address);
  check_system(file.is_open() && bind(file.descriptor(), &address.any, length) == 0 &&
                   listen(file.descriptor(), SOMAXCONN) == 0 &&
                   getsockname(file.descriptor(), &address.any, &length) == 0,
               "listen for the other ranks' hosts");
  return file;
}

File dial(int peer, Listing theirs, const Listing& mine, int rank, Clock::time_point deadline) {
  const std::string action =
      concat("connect to the host of rank ", peer, " (NCCL_SOCKET_IFNAME chooses the interface)");
  // A link-local address is reached through this host's own interface.
  if (theirs.address.any.sa_family == AF_INET6) {
    theirs.address.v6.sin6_scope_id = mine.address.v6.sin6_scope_id;
  }
  File file(socket(theirs.address.any.sa_family, SOCK_STREAM | kSocketFlags, 0));
  const int fd = file.descriptor();
  check_system(file.is_open() && (connect(fd, &theirs.address.any, sizeof(SocketAddress)) == 0 ||
                                  errno == EINPROGRESS),
               action.c_str());
  for (pollfd state{fd, POLLOUT, 0}; poll(&state, 1, kBrieflyMs) <= 0;) {
    errno = ETIMEDOUT;
    check_system(Clock::now() < deadline, action.c_str());
  }
  const Greeting greeting{theirs.secret, rank};
  check_system(send(fd, &greeting, sizeof(greeting), MSG_NOSIGNAL) == sizeof(greeting),
               action.c_str());
  return file;
}

/// Adds connections until there are `count`. A caller without the secret holds nobody up.
void answer(const File& listener, const cpu::Secret& secret, std::size_t count, Sockets& sockets,
            Clock::time_point deadline) {
  std::list<File> callers;
  while (sockets.size() < count) {
    errno = ETIMEDOUT;
    check_system(Clock::now() < deadline, "hear from the other ranks' hosts");
    pollfd state{listener.descriptor(), POLLIN, 0};
    poll(&state, 1, 1);
    File accepted(accept4(listener.descriptor(), nullptr, nullptr, kSocketFlags));
    if (accepted.is_open()) callers.push_back(std::move(accepted));
    std::erase_if(callers, [&](File& caller) {
      Greeting greeting{};
      const ssize_t size = recv(caller.descriptor(), &greeting, sizeof(greeting), MSG_PEEK);
      if (size < ssize_t{sizeof(greeting)}) return size == 0 || (size < 0 && !would_block());
      recv(caller.descriptor(), &greeting, sizeof(greeting), 0);
      if (greeting.secret == secret) sockets[static_cast<int>(greeting.rank)] = std::move(caller);
      return true;
    });
  }
}

}  // namespace

std::shared_ptr<Transport> connect_by_sockets(const Bootstrap& bootstrap, const Topology& topology,
                                              Clock::duration patience) {
  cpu::Host host{};
  bootstrap.attempt([&] { host = cpu::this_host(); });
  const bool is_one_host = std::ranges::count(bootstrap.gather(host), host) == bootstrap.num_ranks;
  Listing mine{};
  File listener;
  bootstrap.attempt([&] {
    const char* rule = std::getenv("NCCL_SOCKET_IFNAME");  // NOLINT(concurrency-mt-unsafe)
    if (is_one_host) rule = "=lo";
    mine = {choose_address(rule == nullptr ? "" : rule), cpu::make_secret()};
    listener = listen_at(mine.address);
  });
  const std::vector<Listing> all = bootstrap.gather(mine);
  Sockets sockets;
  const auto deadline = Clock::now() + patience;
  const std::vector<int> neighbours = neighbours_of(topology);
  // The kernel holds connections until they are accepted, so nobody waits for a rank that failed.
  bootstrap.attempt([&] {
    for (const int peer : neighbours) {
      if (peer < topology.rank)
        sockets[peer] = dial(peer, all[peer], mine, topology.rank, deadline);
    }
  });
  bootstrap.attempt([&] {
    answer(listener, mine.secret, neighbours.size(), sockets, Clock::now() + patience);
    for (const auto& [peer, socket] : sockets) {
      const int on = 1;
      check_system(setsockopt(socket.descriptor(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) == 0,
                   "set up a connection");
    }
  });
  return std::make_shared<SocketTransport>(std::move(sockets));
}

}  // namespace fanfold::net
