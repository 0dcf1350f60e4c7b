// Where a rank stands in its group.
#pragma once

namespace fanfold {

/// A group is cut into equal domains of consecutive ranks, which can map each other's memory. The
/// ranks that have the same place in their domains are a rail, and only they send each other rows
/// over the network.
struct Topology {
  int rank = 0;
  int num_ranks = 1;
  int domain_size = 1;

  [[nodiscard]] constexpr int num_domains() const { return num_ranks / domain_size; }
  [[nodiscard]] constexpr bool crosses() const { return num_ranks > domain_size; }
  [[nodiscard]] constexpr int domain() const { return rank / domain_size; }
  [[nodiscard]] constexpr int place() const { return rank % domain_size; }
  [[nodiscard]] constexpr int first_in_domain() const { return rank - place(); }
  [[nodiscard]] constexpr int on_rail(int other_domain) const {
    return other_domain * domain_size + place();
  }
};

}  // namespace fanfold
