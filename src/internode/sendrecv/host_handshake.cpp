#include "internode/sendrecv/host_handshake.hpp"

#include <algorithm>

#include "backend/cpu/backend.hpp"
#include "protocol/core/validation.hpp"

namespace fanfold::net {
namespace {

/// Loads are exchanged for this many pieces at a time.
constexpr std::int64_t kPiecesAtOnce = 256;

std::int64_t descriptors_bytes(const Topology& topology) {
  return topology.num_ranks * std::int64_t{sizeof(CallDescriptor)};
}

std::int64_t wall_clock_ns() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

HostHandshake::HostHandshake(const Topology& topology, const Links& links, protocol::Status& status)
    : topology_(topology),
      status_(status),
      memory_(cpu::allocate_lines(descriptors_bytes(topology) +
                                  2 * kPiecesAtOnce * topology.num_domains() * 4)),
      link_(links.control),
      descriptors_{static_cast<std::byte*>(memory_.get()), sizeof(CallDescriptor)},
      hops_(gathering(topology, descriptors_)) {
  std::fill_n(descriptors_.items, descriptors_bytes(topology), std::byte{0});
}

protocol::Fault HostHandshake::meet(CallDescriptor mine, std::uint64_t serial) {
  mine.stamp = protocol::stamp_of(serial);
  mine.arrived_ns = wall_clock_ns();
  descriptors_.of(topology_, topology_.rank) = mine;
  straggler_ = {topology_.rank, 0};
  for (int hop = 0; hop < 2 && !hops_.at(hop).sends.empty(); ++hop) {
    // A rank that is itself waiting for a dead one gets the time to say so.
    if (carry(hops_.at(hop), hop * kGrace)) continue;
    name_the_missing(mine.stamp, hop);
    return {protocol::FaultKind::kNone, 0};
  }

  for (int rank = 0; rank < topology_.num_ranks; ++rank) {
    if (descriptor(rank).arrived_ns > descriptor(straggler_.rank).arrived_ns)
      straggler_.rank = rank;
  }
  straggler_.waited_ns =
      std::min(descriptor(straggler_.rank).arrived_ns, wall_clock_ns()) - mine.arrived_ns;
  protocol::Fault first_error = protocol::validate_headers(
      topology_.rank, topology_.num_ranks, [&](int rank) { return &descriptor(rank).header; });
  first_error.finder = topology_.rank;
  return first_error;
}

bool HostHandshake::carry(const Batch& batch, Clock::duration patience) {
  bytes_sent_ += batch.crossing_bytes(topology_);
  link_->start(batch, nullptr);
  link_->finish(nullptr, patience);
  return !is_lost(status_);
}

void HostHandshake::name_the_missing(std::uint64_t stamp, int hop) {
  if (status_.lost_peer != protocol::kUnknownRank) return;
  for (const Message& message : hops_.at(hop).receives) {
    const std::span descriptors(static_cast<const CallDescriptor*>(message.data),
                                message.num_bytes / sizeof(CallDescriptor));
    if (std::ranges::any_of(descriptors, [&](const CallDescriptor& descriptor) {
          return descriptor.stamp != stamp;
        })) {
      missing_.push_back(message.peer);
    }
  }
  // Of several, some may only be late.
  if (missing_.size() == 1) status_.lost_peer = missing_.front();
}

void HostHandshake::exchange(Loads& loads) {
  const std::int64_t domains = topology_.num_domains();
  const std::int64_t num_pieces = std::ssize(loads.sent) / domains;
  auto* out = reinterpret_cast<std::int32_t*>(descriptors_.items + descriptors_bytes(topology_));
  std::int32_t* in = out + kPiecesAtOnce * domains;
  loads.received.resize(loads.sent.size());
  for (std::int64_t first = 0; first < num_pieces; first += kPiecesAtOnce) {
    const std::int64_t count = std::min(kPiecesAtOnce, num_pieces - first);
    const auto for_each_load = [&](auto action) {
      for (std::int64_t i = 0; i < count * domains; ++i) {
        action(first * domains + i, i % domains * kPiecesAtOnce + i / domains);
      }
    };
    Batch batch;
    for (int domain = 0; domain < domains; ++domain) {
      if (domain == topology_.domain()) continue;
      const int peer = topology_.on_rail(domain);
      batch.sends.push_back({peer, out + domain * kPiecesAtOnce, count * 4});
      batch.receives.push_back({peer, in + domain * kPiecesAtOnce, count * 4});
    }
    for_each_load([&](std::int64_t load, std::int64_t word) { out[word] = loads.sent[load]; });
    if (!carry(batch, kGrace)) return;
    for_each_load([&](std::int64_t load, std::int64_t word) { loads.received[load] = in[word]; });
  }
}

}  // namespace fanfold::net
