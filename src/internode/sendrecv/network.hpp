// A rank's calls in a group of several domains.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "internode/sendrecv/pipeline.hpp"
#include "internode/sendrecv/send_counts.hpp"

namespace fanfold::net {

class Network {
 public:
  Network(const Topology& topology, protocol::Backend& backend, Links links,
          std::int64_t window_bytes);
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  /// Waits for queued calls, which need the links' watchdog.
  ~Network() { state_.backend.drain(); }

  /// Makes the call that `launches` would make in one domain. With the plan's `send_counts`, only
  /// the rows that are needed travel. False if it has failed, and the rank's status says how.
  [[nodiscard]] bool run(std::span<protocol::Launch> launches, const SendCounts* send_counts,
                         Stream stream);
  /// For the plan that the latest call has finished. Null unless all ranks waited for it.
  [[nodiscard]] std::shared_ptr<const SendCounts> read_send_counts(const protocol::PlanView& plan,
                                                                   Stream stream) const;
  [[nodiscard]] std::int64_t bytes_sent() const {
    return state_.bytes_sent + handshake_.bytes_sent();
  }
  [[nodiscard]] std::span<const int> missing() const { return handshake_.missing(); }

 private:
  /// False if the group has ended.
  bool agree(const CallDescriptor& descriptor);
  bool plan(const protocol::Call& call, Stream stream);
  bool exchange(std::span<protocol::Launch> passes, const SendCounts* send_counts, Stream stream);
  [[nodiscard]] CallDescriptor describe(const protocol::Call& call,
                                        const SendCounts* send_counts) const;
  [[nodiscard]] protocol::Cut cut_for(const protocol::Call& call,
                                      const SendCounts* send_counts) const;
  [[nodiscard]] Loads loads_for(const protocol::Cut& cut, const SendCounts* send_counts);
  void close(const protocol::Call& call, Stream stream);
  void settle_failure(Stream stream);

  protocol::Status& status_;
  // Declared before the links, so that it outlasts all messages.
  std::shared_ptr<void> memory_;
  HostHandshake handshake_;
  Links links_;
  NetworkState state_;
  /// Counts handshakes and passes, alike on all ranks.
  std::uint64_t serial_ = 0;
  /// What the hosts found wrong.
  protocol::Fault first_error_{protocol::FaultKind::kNone, 0};
  Straggler straggler_;
};

}  // namespace fanfold::net
