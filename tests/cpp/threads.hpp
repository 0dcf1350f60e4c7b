// Ranks that are threads, and yet form their group as processes would.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <barrier>
#include <future>
#include <string>
#include <vector>

#include "fanfold/bootstrap.hpp"

namespace fanfold::tests {

inline constexpr std::chrono::seconds kTimeout{60};

class AllGather {
 public:
  explicit AllGather(int ranks) : barrier_(ranks), offered_(ranks) {}

  void operator()(int rank, std::span<const std::byte> mine, std::span<std::byte> all) {
    offered_.at(rank) = mine;
    barrier_.arrive_and_wait();
    for (const auto& theirs : offered_)
      all = {std::ranges::copy(theirs, all.begin()).out, all.end()};
    barrier_.arrive_and_wait();
  }

  [[nodiscard]] Bootstrap of(int rank) {
    return {rank, static_cast<int>(offered_.size()), std::bind_front(std::ref(*this), rank)};
  }

 private:
  std::barrier<> barrier_;
  std::vector<std::span<const std::byte>> offered_;
};

/// `play(rank)` says what went wrong, if anything.
template <class Play>
void expect_exact(int ranks, Play play) {
  std::vector<std::future<std::string>> outcomes;
  outcomes.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    outcomes.push_back(std::async(std::launch::async, play, rank));
  }
  for (auto& outcome : outcomes) EXPECT_EQ(outcome.get(), "");
}

}  // namespace fanfold::tests
