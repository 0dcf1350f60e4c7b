// The launches that a call across domains adds to those within each domain. None of them waits.
//
// A token's owner writes route metadata to the rank on its rail in each domain that the token
// needs. That rank is the owner's forwarder: it owns the token within its domain, and replies with
// the domain's sum.
#pragma once

#include <cstdint>

#include "internode/stages/staging.hpp"
#include "protocol/core/call.hpp"

namespace fanfold::protocol {

enum class Step : std::uint8_t {
  // Planning. The network gathers the counts after the first.
  kCount,
  kLayOut,
  kResolve,
  // The owner writes metadata and rows.
  kAddress,
  kPack,
  // The forwarder makes a batch of those, and replies once its domain has served that.
  kAdmit,
  kReply,
  // The owner reads the replies, and sums their rows.
  kCollect,
  kUnpack,
  /// Ends every call, and poisons the output of one that has failed.
  kClose,
};

FANFOLD_HD constexpr bool moves_rows(Step step) {
  return step == Step::kPack || step == Step::kUnpack || step == Step::kClose;
}

struct StepArguments {
  Step step;
  Topology topology = {};
  /// Names the call, which a graph's replays repeat.
  std::uint64_t serial;
  Gathered<RankCounts> gathered_counts;
  Piece piece;
  int piece_index;
  /// The rank's own tokens in the piece.
  int first_token;
  int num_tokens;
  /// For kAdmit: the rows that each rank of the domain has.
  PerRank<std::int32_t> num_rows;
  // For kClose, from the host.
  Fault fault;
  int latest_peer;
  std::int64_t waited_ns;

  [[nodiscard]] FANFOLD_HD std::uint64_t stamp() const { return stamp_of(serial, piece_index); }
  [[nodiscard]] FANFOLD_HD RankCounts& counts_of(int rank) const {
    return gathered_counts.of(topology, rank);
  }
  [[nodiscard]] FANFOLD_HD int slot_to(int domain) const {
    return Piece::slot_to(topology, domain);
  }
};

struct Task {
  /// As the call would be in one domain, with the whole group's plan.
  Call call;
  StepArguments arguments;
};

}  // namespace fanfold::protocol
