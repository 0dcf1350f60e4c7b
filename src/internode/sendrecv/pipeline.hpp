// One pass of a call over all its pieces, in the order that overlaps the network with the domain.
#pragma once

#include <cstdint>

#include "backend/backend.hpp"
#include "internode/sendrecv/host_handshake.hpp"

namespace fanfold::net {

/// What a rank has for its calls across domains.
struct NetworkState {
  Topology topology;
  protocol::Backend& backend;
  protocol::Staging staging;
  std::byte* memory;
  Link& link;
  /// Of all messages to other domains that the host has queued.
  std::int64_t bytes_sent = 0;

  void start(const Batch& batch, Stream stream);
};

class Pipeline {
 public:
  /// `launch` is the pass as it would be in one domain. The last of a call `commits` it.
  Pipeline(NetworkState& state, const protocol::Launch& launch, const protocol::Cut& cut,
           const Loads& loads, std::uint64_t serial, bool commits, Stream stream);

  void run();

 private:
  void send(int index);
  void serve(int index);
  void collect(int index);

  [[nodiscard]] int num_pieces() const;
  [[nodiscard]] protocol::Piece piece(int index) const;
  void run_task(protocol::Step step, int index);
  void run_in_domain(int index);
  /// The route metadata of a piece, or else its replies, with the rows if they go that way.
  [[nodiscard]] Batch messages(int index, bool is_outbound) const;

  NetworkState& state_;
  const protocol::Launch& launch_;
  protocol::Cut cut_;
  const Loads& loads_;
  std::uint64_t serial_;
  Stream stream_;
  bool commits_;
  bool folds_;
  bool replies_;
};

}  // namespace fanfold::net
