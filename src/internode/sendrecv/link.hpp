// Batches of messages between ranks, in the order of a stream and with a deadline.
#pragma once

#include <chrono>
#include <memory>
#include <span>
#include <vector>

#include "common/topology.hpp"
#include "fanfold/group.hpp"
#include "fanfold/transport.hpp"
#include "internode/stages/staging.hpp"

namespace fanfold::net {

using Clock = std::chrono::steady_clock;

/// The time that news of a failure gets to spread before a rank draws its own conclusions.
inline constexpr std::chrono::milliseconds kGrace{500};

struct Batch {
  std::vector<Message> sends;
  std::vector<Message> receives;
  /// Set on the last batch of a call that goes each way. It must span the rail.
  bool commits = false;

  /// What it sends to other domains.
  [[nodiscard]] std::int64_t crossing_bytes(const Topology& topology) const;
};

/// Once a link is lost it moves nothing and waits for nothing, and the rank's tasks fail.
class Link {
 public:
  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  /// The batch begins after the work on `stream`, and runs beside what is queued there next.
  virtual void start(const Batch& batch, Stream stream) = 0;
  /// Work that is queued on `stream` from now on follows the oldest unfinished batch.
  virtual void finish(Stream stream, Clock::duration patience) = 0;
  /// Closes the connections, which tells the peers.
  virtual void abort() = 0;
};

struct Links {
  /// Between the hosts, which wait for it. It does not wait for any stream.
  std::shared_ptr<Link> control;
  std::shared_ptr<Link> rows;
};

/// A link that waits on the host.
std::shared_ptr<Link> link_over(std::shared_ptr<Transport> transport, const Topology& topology,
                                protocol::Status& status, const GroupOptions& options);

void lose_link(protocol::Status& status, int peer);
bool is_lost(protocol::Status& status);
bool has_faulted(protocol::Status& status);

/// The other ranks of the domain, and then those of the rail.
std::vector<int> neighbours_of(const Topology& topology);

/// The two hops of an all-gather. In the first each rank hears from all its neighbours, so those of
/// a rank that has stopped can name it. In the second the domain shares what its rails brought.
template <class Item>
std::array<Batch, 2> gathering(const Topology& topology, const protocol::Gathered<Item>& items) {
  const auto item = [&](int peer, int rank) {
    return Message{peer, &items.of(topology, rank), items.pitch};
  };
  const auto rail = [&](int peer, int rank) {
    return Message{peer, &items.of(topology, rank % topology.domain_size),
                   items.pitch * topology.num_domains()};
  };
  std::array<Batch, 2> hops;
  for (const int peer : neighbours_of(topology)) {
    hops[0].sends.push_back(item(peer, topology.rank));
    hops[0].receives.push_back(item(peer, peer));
    if (peer / topology.domain_size != topology.domain()) continue;
    hops[1].sends.push_back(rail(peer, topology.rank));
    hops[1].receives.push_back(rail(peer, peer));
  }
  return hops;
}

}  // namespace fanfold::net
