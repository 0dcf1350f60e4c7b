#include "scheduler.hpp"

#include <gtest/gtest.h>

#include <array>
#include <set>

#include "scenario.hpp"

namespace fanfold::tests {
namespace {

constexpr std::chrono::seconds kTimeout{2};

/// Chunks of a few tokens in very few slots, so that every slot is reused many times.
std::vector<Group> tiny_groups(unsigned seed, int ranks, Overrides& overrides) {
  constexpr std::array<std::uint64_t, 6> kCallsMade{
      0, (1ULL << 31) - 5, (1ULL << 32) - 5, (1ULL << 43) - 5, (1ULL << 44) - 5, UINT64_MAX - 5};
  overrides.calls_made = kCallsMade.at(seed % kCallsMade.size());
  overrides.retune = [seed](protocol::Operation /*operation*/, Tuning& tuning) {
    const int slots = 2 + static_cast<int>(seed % 3);
    const int item_bytes = 16 << seed % 5;
    tuning.cutting = {
        static_cast<int>(1 + seed % 7), 4, slots, slots, item_bytes, 2 * item_bytes, 2};
  };
  return Group::local(ranks, {.timeout = kTimeout,
                              .window_bytes = kMinWindowBytes + (seed % 2 == 0 ? 0 : 600 << 10),
                              .overrides = &overrides});
}

TEST(Scheduler, NoInterleavingDeadlocksOrSpoilsAResult) {
  for (unsigned seed = 0; seed < 400; ++seed) {
    const int ranks = 1 + static_cast<int>(seed / 2 % 4);
    const Scenario scenario(seed,
                            {.ranks = ranks, .steps = 8, .most_tokens = 30, .most_width = 40});
    Scheduler scheduler(seed);
    Overrides overrides = scheduler.overrides();
    std::vector<Group> groups = tiny_groups(seed, ranks, overrides);
    for (const std::string& outcome :
         scheduler.run(groups, [&](Group& g) { return scenario.play(g); })) {
      ASSERT_EQ(outcome, "") << "seed " << seed;
    }
  }
}

TEST(Scheduler, SurvivorsNameTheRankThatStoppedWhereverItStops) {
  constexpr int kRanks = 4;
  for (unsigned seed = 0; seed < 200; ++seed) {
    const Scenario scenario(seed,
                            {.ranks = kRanks, .steps = 30, .most_tokens = 30, .most_width = 8});
    const int stopped = static_cast<int>(seed % kRanks);
    Scheduler scheduler(seed);
    scheduler.freeze(stopped, static_cast<int>(seed * 5));
    Overrides overrides = scheduler.overrides();
    std::vector<Group> groups = tiny_groups(seed, kRanks, overrides);
    // The rank that stopped wakes at the end, and must not take anything for a result either.
    for (const std::string& outcome :
         scheduler.run(groups, [&](Group& g) { return scenario.play(g); })) {
      ASSERT_TRUE(outcome.starts_with("rank " + std::to_string(stopped) + " did not answer"))
          << "seed " << seed << ": " << outcome;
    }
  }
}

class SchedulerBytes : public testing::TestWithParam<std::tuple<int, bool>> {};

TEST_P(SchedulerBytes, ATokenCrossesOncePerRankEachWay) {
  constexpr int kRanks = 4;
  constexpr int kExperts = 16;
  constexpr int kTopK = 6;
  constexpr RowFormat kFormat{DType::kFloat32, 256};
  const int tokens = std::get<0>(GetParam());
  const bool defer = std::get<1>(GetParam());

  std::minstd_rand random(tokens);
  std::array<std::vector<std::int32_t>, kRanks> ids;
  std::set<std::array<int, 3>> visits;
  for (int owner = 0; owner < kRanks; ++owner) {
    for (int i = 0; i < tokens * kTopK; ++i) {
      const int server = ids.at(owner).emplace_back(random() % kExperts) / (kExperts / kRanks);
      if (server != owner) visits.insert({owner, i / kTopK, server});
    }
  }

  Scheduler scheduler(0);
  const Overrides overrides = scheduler.overrides();
  auto groups =
      Group::local(kRanks, {.timeout = kTimeout, .window_bytes = 8 << 20, .overrides = &overrides});
  const auto outcomes = scheduler.run(groups, [&](Group& group) {
    const Routing routing{RoutingKind::kInt32Ids, ids.at(group.rank()).data(), tokens, kTopK,
                          kExperts};
    const PlanOptions options{.capacity = kRanks * tokens * kTopK};
    std::vector<std::byte> storage(group.plan_bytes(routing, options));
    std::vector<std::byte> x(tokens * kFormat.row_bytes);
    std::vector<std::byte> rows(x.size() * kRanks * kTopK);
    const std::vector<float> weights(ids[0].size(), 2);
    const std::array payloads{Payload{kFormat, x.data(), rows.data()}};
    const Plan plan = group.dispatch(routing, options, storage.data(),
                                     {.payloads = payloads, .defer = defer}, nullptr);
    group.combine(plan, {.payload = {kFormat, rows.data(), x.data()}, .weights = weights.data()},
                  nullptr);
    return "";
  });
  EXPECT_EQ(outcomes, std::vector<std::string>(kRanks));
  EXPECT_EQ(scheduler.crossed_bytes(), 2 * std::ssize(visits) * kFormat.row_bytes);
}

INSTANTIATE_TEST_SUITE_P(SchedulerPaths, SchedulerBytes,
                         testing::Combine(testing::Values(20, 500), testing::Bool()));

}  // namespace
}  // namespace fanfold::tests
