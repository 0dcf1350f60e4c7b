// A seeded sequence of calls on FP32 rows of small integers, whose results are known exactly.
#pragma once

#include <cstdint>
#include <memory_resource>
#include <string>
#include <vector>

#include "fanfold/fanfold.hpp"

namespace fanfold::tests {

/// What ranks read or write. A test may have it pinned, through the default memory resource.
template <class T>
using Array = std::pmr::vector<T>;

struct ScenarioSize {
  int ranks;
  int steps;
  int most_tokens;
  int most_width;
  bool lends = true;
};

class Scenario {
 public:
  Scenario(unsigned seed, const ScenarioSize& size);

  /// Makes one rank's calls. Returns the first wrong result in words, or nothing.
  [[nodiscard]] std::string play(Group& group) const;

 private:
  struct Source {
    int owner;
    int token;
  };
  struct Routed {
    int top_k;
    int num_experts;
    int pad_multiple;
    /// For each rank.
    std::vector<int> num_tokens;
    std::vector<Array<std::int32_t>> ids;
    /// For each rank's rows. Padding has owner -1.
    std::vector<std::vector<Source>> sources;
  };
  struct Step {
    /// Made in this step if no earlier one used it.
    int routing;
    int width;
    bool combines;
    bool weighted;
    bool invariant;
    bool differentiates;
    /// Bits, one per rank.
    std::uint32_t waits, defers, lends;
  };
  class Player;

  std::vector<Routed> routings_;
  std::vector<Step> steps_;
  /// Each rank's latest input, which a late peer may read even after the call has failed.
  mutable std::vector<Array<float>> inputs_;
};

}  // namespace fanfold::tests
