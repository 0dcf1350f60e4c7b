// What the host knows of a plan for which all ranks waited: which tokens go to which domain.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "internode/stages/staging.hpp"

namespace fanfold::net {

class SendCounts {
 public:
  /// `routes` has `per_token` for each of this rank's tokens. `summary` is the plan's.
  SendCounts(const Topology& topology, const protocol::PlanSummary& summary,
             std::span<const protocol::Route> routes, int per_token);

  [[nodiscard]] std::uint64_t serial() const { return serial_; }
  /// The most on any rank.
  [[nodiscard]] int top_k() const { return top_k_; }

  /// The entries in the metadata to `domain` for the tokens from `first` up to `end`.
  [[nodiscard]] int entries(bool by_choice, int domain, std::int64_t first, std::int64_t end) const;
  /// The entries for the busiest domain, of all tokens.
  [[nodiscard]] int most_entries(bool by_choice) const;
  /// So many consecutive tokens never give a domain more than `entries`.
  [[nodiscard]] int tokens_that_fit(bool by_choice, int entries) const;

 private:
  /// For each domain, the token of each entry, in order.
  using Tokens = std::vector<std::vector<std::int32_t>>;

  [[nodiscard]] const Tokens& tokens(bool by_choice) const {
    return by_choice ? of_choices_ : distinct_;
  }

  std::uint64_t serial_;
  int top_k_;
  Tokens of_choices_;
  Tokens distinct_;
};

}  // namespace fanfold::net
