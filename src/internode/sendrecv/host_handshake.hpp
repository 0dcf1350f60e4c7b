// Before a call is queued, the hosts of all ranks agree on it. The network takes its sizes from the
// host, and has no defence against two ends that differ on one.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "internode/sendrecv/link.hpp"

namespace fanfold::net {

/// What each host says of a call.
struct CallDescriptor {
  std::uint64_t stamp;
  protocol::Header header;
  /// By the wall clock, which only has to tell who came last.
  std::int64_t arrived_ns;
  /// From the send counts: the tokens that a piece may have, and the entries that the metadata may
  /// need.
  std::int32_t piece_tokens;
  std::int32_t most_entries;
  std::int32_t num_rows;
  bool waits_for_rows;
  bool has_values;
};

/// The entries in the route metadata of a call, by piece and then by domain.
struct Loads {
  std::vector<std::int32_t> sent;
  std::vector<std::int32_t> received;
  /// The rows that each rank of the domain has for them.
  protocol::PerRank<std::int32_t> num_rows{};
};

struct Straggler {
  int rank = 0;
  std::int64_t waited_ns = 0;
};

class HostHandshake {
 public:
  HostHandshake(const Topology& topology, const Links& links, protocol::Status& status);

  /// Gathers all descriptors, and validates them unless the link is lost.
  [[nodiscard]] protocol::Fault meet(CallDescriptor mine, std::uint64_t serial);
  [[nodiscard]] const CallDescriptor& descriptor(int rank) const {
    return descriptors_.of(topology_, rank);
  }
  /// The most that `field(descriptor)` is on any rank.
  template <class Field>
  [[nodiscard]] auto most(Field field) const {
    auto value = field(descriptor(0));
    for (int rank = 1; rank < topology_.num_ranks; ++rank) {
      value = std::max(value, field(descriptor(rank)));
    }
    return value;
  }
  /// The rank that came last to the latest handshake.
  [[nodiscard]] Straggler straggler() const { return straggler_; }

  /// The neighbours that had not been heard when the link was lost in a handshake.
  [[nodiscard]] std::span<const int> missing() const { return missing_; }

  /// Tells the rail `loads.sent`, and fills in `loads.received`.
  void exchange(Loads& loads);
  [[nodiscard]] std::int64_t bytes_sent() const { return bytes_sent_; }

 private:
  /// False if the link is lost.
  bool carry(const Batch& batch, Clock::duration patience);
  void name_the_missing(std::uint64_t stamp, int hop);

  Topology topology_;
  protocol::Status& status_;
  // Declared before the link, so that it outlasts all messages.
  std::shared_ptr<void> memory_;
  std::shared_ptr<Link> link_;
  protocol::Gathered<CallDescriptor> descriptors_;
  std::array<Batch, 2> hops_;
  Straggler straggler_;
  std::vector<int> missing_;
  std::int64_t bytes_sent_ = 0;
};

}  // namespace fanfold::net
