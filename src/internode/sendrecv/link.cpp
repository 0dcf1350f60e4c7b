#include "internode/sendrecv/link.hpp"

#include <algorithm>
#include <utility>

namespace fanfold::net {
namespace {

using Word = protocol::SystemAtomic<std::uint32_t>;

class HostLink final : public Link {
 public:
  HostLink(std::shared_ptr<Transport> transport, const Topology& topology, protocol::Status& status,
           const GroupOptions& options)
      : transport_(std::move(transport)),
        neighbours_(neighbours_of(topology)),
        status_(status),
        timeout_(std::chrono::duration_cast<Clock::duration>(options.timeout)),
        interrupted_(options.interrupted) {}

  void start(const Batch& batch, Stream /*stream*/) override {
    if (!is_lost(status_)) transport_->start(batch.sends, batch.receives);
  }

  void finish(Stream /*stream*/, Clock::duration patience) override {
    auto deadline = Clock::now() + timeout_ + patience;
    while (!is_lost(status_)) {
      const Transport::Progress progress = transport_->wait_briefly();
      if (progress == Transport::Progress::kDone) return;
      const Word cancelled(status_.cancelled);
      if (interrupted_ != nullptr && cancelled.load() == 0 && interrupted_()) cancelled.store(1);
      // A rank that has failed goes on only to tell its peers, and they may have left already.
      if (has_faulted(status_)) deadline = std::min(deadline, Clock::now() + kGrace);
      if (progress == Transport::Progress::kBroken || cancelled.load() != 0 ||
          Clock::now() > deadline) {
        // A rank of the domain would have sounded the alarm before closing, so it comes first.
        const auto gone =
            std::ranges::find_if(neighbours_, [&](int peer) { return transport_->has_lost(peer); });
        lose_link(status_, gone == neighbours_.end() ? protocol::kUnknownRank : *gone);
      }
    }
  }

  void abort() override {
    if (!std::exchange(is_aborted_, true)) transport_->abort();
  }

 private:
  std::shared_ptr<Transport> transport_;
  std::vector<int> neighbours_;
  protocol::Status& status_;
  Clock::duration timeout_;
  bool (*interrupted_)();
  bool is_aborted_ = false;
};

}  // namespace

std::int64_t Batch::crossing_bytes(const Topology& topology) const {
  std::int64_t total = 0;
  for (const Message& message : sends) {
    if (message.peer / topology.domain_size != topology.domain()) total += message.num_bytes;
  }
  return total;
}

std::shared_ptr<Link> link_over(std::shared_ptr<Transport> transport, const Topology& topology,
                                protocol::Status& status, const GroupOptions& options) {
  return std::make_shared<HostLink>(std::move(transport), topology, status, options);
}

void lose_link(protocol::Status& status, int peer) {
  if (is_lost(status)) return;
  protocol::SystemAtomic<std::int32_t>(status.lost_peer).store(peer);
  Word(status.link_lost).store(1);
}

bool is_lost(protocol::Status& status) { return Word(status.link_lost).load() != 0; }
bool has_faulted(protocol::Status& status) { return Word(status.faulted).load() != 0; }

std::vector<int> neighbours_of(const Topology& topology) {
  std::vector<int> ranks;
  for (int place = 0; place < topology.domain_size; ++place) {
    if (place != topology.place()) ranks.push_back(topology.first_in_domain() + place);
  }
  for (int domain = 0; domain < topology.num_domains(); ++domain) {
    if (domain != topology.domain()) ranks.push_back(topology.on_rail(domain));
  }
  return ranks;
}

}  // namespace fanfold::net
