// A rank's calls in a group of several domains.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "internode/sendrecv/manifest.hpp"
#include "internode/sendrecv/pipeline.hpp"

namespace fanfold::net {

class Network {
 public:
  Network(const Topology& topology, protocol::Backend& backend, Links links,
          std::int64_t window_bytes);
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  /// Waits for queued calls, which need the links' watchdog.
  ~Network() { station_.backend.drain(); }

  /// Makes the call that `launches` would make in one domain. With the plan's `manifest`, only the
  /// rows that are needed travel. False if it has failed, and the rank's status says how.
  [[nodiscard]] bool run(std::span<protocol::Launch> launches, const Manifest* manifest,
                         Stream stream);
  /// For the plan that the latest call has finished. Null unless all ranks waited for it.
  [[nodiscard]] std::shared_ptr<const Manifest> read_manifest(const protocol::PlanView& plan,
                                                              Stream stream) const;
  [[nodiscard]] std::int64_t bytes_sent() const {
    return station_.bytes_sent + conference_.bytes_sent();
  }
  [[nodiscard]] std::span<const int> missing() const { return conference_.missing(); }

 private:
  /// False if the group has ended.
  bool agree(const Card& card);
  bool plan(const protocol::Call& call, Stream stream);
  bool exchange(std::span<protocol::Launch> passes, const Manifest* manifest, Stream stream);
  [[nodiscard]] Card card_for(const protocol::Call& call, const Manifest* manifest) const;
  [[nodiscard]] protocol::Cut cut_for(const protocol::Call& call, const Manifest* manifest) const;
  [[nodiscard]] Loads loads_for(const protocol::Cut& cut, const Manifest* manifest);
  void close(const protocol::Call& call, Stream stream);
  void settle_failure(Stream stream);

  protocol::Status& status_;
  // Declared before the links, so that it outlasts all messages.
  std::shared_ptr<void> memory_;
  Conference conference_;
  Links links_;
  Station station_;
  /// Counts meetings and passes, alike on all ranks.
  std::uint64_t serial_ = 0;
  /// What the hosts found wrong.
  protocol::Fault verdict_{protocol::FaultKind::kNone, 0};
  Straggler straggler_;
};

}  // namespace fanfold::net
