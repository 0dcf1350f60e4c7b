// The C++ interface on real threads. ThreadSanitizer runs these too.
#include <gtest/gtest.h>

#include <algorithm>
#include <thread>

#include "host/tuning.hpp"
#include "scenario.hpp"
#include "threads.hpp"

namespace fanfold::tests {
namespace {

void play_on(const Scenario& scenario, std::vector<Group> groups) {
  expect_exact(static_cast<int>(groups.size()),
               [&](int rank) { return scenario.play(groups[rank]); });
}

TEST(Group, SequencesOfCallsAreExactOnBothPaths) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    const int ranks = 2 + static_cast<int>(seed % 3);
    const std::int64_t window_bytes = seed % 2 == 0 ? kMinWindowBytes : 4 << 20;
    play_on(Scenario(seed, {.ranks = ranks, .steps = 25, .most_tokens = 200, .most_width = 300}),
            Group::local(ranks, {.timeout = kTimeout, .window_bytes = window_bytes}));
  }
}

TEST(Group, SeveralThreadsServeOneRank) {
  for (const std::int64_t window_bytes : {std::int64_t{1} << 20, kDefaultWindowBytes}) {
    play_on(Scenario(1, {.ranks = 3, .steps = 8, .most_tokens = 150, .most_width = 6000}),
            Group::local(3, {.sms = 3, .timeout = kTimeout, .window_bytes = window_bytes}));
  }
}

TEST(Group, SeventyTwoRanks) {
  play_on(Scenario(2, {.ranks = kMaxRanks, .steps = 5, .most_tokens = 40, .most_width = 16}),
          Group::local(kMaxRanks, {.timeout = kTimeout, .window_bytes = 1 << 20}));
}

TEST(Group, CallNumbersMayPassAnyPowerOfTwo) {
  for (const int bits : {31, 32, 44}) {
    Overrides overrides;
    overrides.calls_made = (std::uint64_t{1} << bits) - 100;
    play_on(
        Scenario(bits, {.ranks = 2, .steps = 130, .most_tokens = 60, .most_width = 32}),
        Group::local(2, {.timeout = kTimeout, .window_bytes = 1 << 20, .overrides = &overrides}));
  }
}

TEST(Group, TheFirstCallIsExactOnDirtyMemoryWhenARankIsLate) {
  constexpr int kRanks = 2;
  constexpr std::int64_t kWindowBytes = 1 << 20;
  struct alignas(128) Memory {
    std::array<std::byte, kWindowBytes> bytes;
  };
  std::vector<Memory> memory(kRanks);
  const std::array<void*, kRanks> windows{memory.data(), &memory[1]};
  AllGather in_time(kRanks);

  for (unsigned round = 0; round < 20; ++round) {
    for (Memory& window : memory) window.bytes.fill(std::byte{0xFF});
    const Scenario scenario(round,
                            {.ranks = kRanks, .steps = 2, .most_tokens = 40, .most_width = 32});
    expect_exact(kRanks, [&](int rank) {
      const auto all_gather = [&](std::span<const std::byte> mine, std::span<std::byte> all) {
        in_time(rank, mine, all);
        if (rank == 1) std::this_thread::sleep_for(std::chrono::milliseconds(5));
      };
      Group group({rank, kRanks, all_gather}, windows,
                  {.timeout = kTimeout, .window_bytes = kWindowBytes});
      return scenario.play(group);
    });
  }
}

TEST(Group, WrongPointersAreRefusedAndTheGroupGoesOn) {
  Group group = std::move(Group::local(1, {}).front());
  const std::array<std::int32_t, 2> ids{0, 0};
  const Routing routing{RoutingKind::kInt32Ids, ids.data(), 1, 2, 1};
  std::vector<std::byte> storage(group.plan_bytes(routing, {}));
  EXPECT_THROW(group.plan(routing, {}, nullptr, nullptr), std::invalid_argument);
  EXPECT_THROW(group.plan(routing, {}, &storage[1], nullptr), std::invalid_argument);
  const Plan plan = group.plan(routing, {}, storage.data(), nullptr);
  EXPECT_EQ(plan.tokens_per_expert()[0], 2);

  std::array<float, 2> rows{1, 2};
  float sum = 0;
  const RowFormat format{DType::kFloat32, 4};
  EXPECT_THROW(group.combine(plan, {{format, nullptr, &sum}}, nullptr), std::invalid_argument);
  EXPECT_THROW(group.combine(plan, {{format, rows.data(), &rows[1]}}, nullptr),
               std::invalid_argument);
  EXPECT_THROW(group.combine(plan, {{{DType::kFloat32, 3}, rows.data(), &sum}}, nullptr),
               std::invalid_argument);
  group.combine(plan, {{format, rows.data(), &sum}}, nullptr);
  EXPECT_EQ(sum, 3);
}

}  // namespace
}  // namespace fanfold::tests
