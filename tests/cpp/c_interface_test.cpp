// The status codes of the C interface. The MPI example checks its results.
#include <array>
#include <cstring>

#include "fanfold/fanfold.h"
#include "threads.hpp"

namespace fanfold::tests {
namespace {

struct Seat {
  AllGather* all_gather;
  int rank;
};

int gather_two(const void* mine, void* all, std::size_t num_bytes, void* context) {
  const Seat& seat = *static_cast<Seat*>(context);
  (*seat.all_gather)(seat.rank, {static_cast<const std::byte*>(mine), num_bytes},
                     {static_cast<std::byte*>(all), 2 * num_bytes});
  return 0;
}

struct Trip {
  std::array<std::int64_t, 2> ids{0, 1};
  std::int64_t capacity = 4;
  fanfold_dtype dtype = FANFOLD_FLOAT32;
  int id_bytes = 8;
  bool takes_part = true;
};

fanfold_status make(fanfold_group* group, const Trip& trip) {
  const fanfold_routing routing{trip.ids.data(), trip.id_bytes, 1, 2, 2, 0, 1, trip.capacity};
  std::int64_t num_bytes = 0;
  fanfold_status status = fanfold_plan_bytes(group, &routing, &num_bytes);
  std::vector<std::byte> storage(num_bytes);
  fanfold_plan* plan = nullptr;
  if (status == FANFOLD_OK) {
    status = fanfold_plan_create(group, &routing, storage.data(), nullptr, &plan);
  }
  const float x = 3;
  const std::array<float, 2> weights{1, 2};
  std::array<float, 4> rows{};
  float y = 0;
  if (status == FANFOLD_OK) {
    EXPECT_EQ(fanfold_plan_tokens_per_expert(plan)[0], 2);
    status = fanfold_dispatch(group, plan, trip.dtype, 1, &x, rows.data(), nullptr);
  }
  if (status == FANFOLD_OK) {
    status = fanfold_combine(group, plan, trip.dtype, 1, rows.data(), weights.data(), &y, nullptr);
    EXPECT_EQ(y, 9);
  }
  fanfold_plan_destroy(plan);
  return status;
}

/// Rank 0 makes an ordinary round trip, and rank 1 `odd`.
void expect_statuses(const Trip& odd, std::array<fanfold_status, 2> expected, const char* cause) {
  AllGather all_gather(2);
  expect_exact(2, [&](int rank) {
    Seat seat{&all_gather, rank};
    const fanfold_group_options options{FANFOLD_CPU,    0, odd.takes_part ? 60 : 0.2, 0, 0, nullptr,
                                        sizeof(options)};
    fanfold_group* group = nullptr;
    EXPECT_EQ(fanfold_group_create(rank, 2, gather_two, &seat, &options, &group), FANFOLD_OK);
    if (rank == 0 || odd.takes_part) {
      EXPECT_EQ(make(group, rank == 0 ? Trip{} : odd), expected.at(rank));
    }
    fanfold_group_destroy(group);
    const std::string message = fanfold_last_error();
    return rank == 1 || message.find(cause) != std::string::npos ? "" : message;
  });
}

TEST(CInterface, EachErrorHasItsStatus) {
  expect_statuses({}, {FANFOLD_OK, FANFOLD_OK}, "");
  expect_statuses({.ids = {0, 2}}, {FANFOLD_ROUTING_ERROR, FANFOLD_ROUTING_ERROR}, "id 2");
  expect_statuses({.capacity = 1}, {FANFOLD_CAPACITY_ERROR, FANFOLD_CAPACITY_ERROR}, "needs 2");
  expect_statuses({.dtype = FANFOLD_FLOAT16}, {FANFOLD_MISMATCH_ERROR, FANFOLD_MISMATCH_ERROR},
                  "float16");
  expect_statuses({.id_bytes = 2}, {FANFOLD_MISMATCH_ERROR, FANFOLD_INVALID_ARGUMENT}, "refused");
  expect_statuses({.takes_part = false}, {FANFOLD_PEER_TIMEOUT}, "rank 1 did not answer");
}

TEST(CInterface, NullPointersAndAFailedAllGatherAreErrors) {
  const fanfold_group_options options{FANFOLD_CPU, 0, 0, 0, 0, nullptr, sizeof(options)};
  const fanfold_all_gather failing = [](const void*, void*, std::size_t, void*) { return 7; };
  fanfold_group* group = nullptr;
  EXPECT_EQ(fanfold_group_create(0, 1, failing, nullptr, &options, &group), FANFOLD_ERROR);
  EXPECT_STREQ(fanfold_last_error(), "the all-gather returned 7");
  EXPECT_EQ(fanfold_group_create(0, 1, nullptr, nullptr, &options, &group),
            FANFOLD_INVALID_ARGUMENT);
  EXPECT_EQ(fanfold_group_check(group, nullptr), FANFOLD_INVALID_ARGUMENT);
  EXPECT_STREQ(fanfold_last_error(), "the group is a null pointer");
  EXPECT_EQ(fanfold_plan_num_rows(nullptr), -1);
  EXPECT_EQ(fanfold_plan_tokens_per_expert(nullptr), nullptr);
  EXPECT_EQ(fanfold_plan_offsets(nullptr), nullptr);
  EXPECT_STREQ(fanfold_last_error(), "the plan is a null pointer");
}

TEST(CInterface, TheOptionsMayGrow) {
  struct Later {
    fanfold_group_options options;
    std::int64_t added;
  };
  const auto create = [](std::size_t size, std::int64_t added) {
    const auto gather_one = [](const void* mine, void* all, std::size_t num_bytes, void*) {
      return std::memcpy(all, mine, num_bytes), 0;
    };
    Later later{{}, added};
    later.options.device = FANFOLD_CPU;
    later.options.size = size;
    fanfold_group* group = nullptr;
    const fanfold_status status =
        fanfold_group_create(0, 1, gather_one, nullptr, &later.options, &group);
    fanfold_group_destroy(group);
    return status;
  };
  EXPECT_EQ(create(0, 1), FANFOLD_OK);
  EXPECT_EQ(create(sizeof(fanfold_group_options), 1), FANFOLD_OK);
  EXPECT_EQ(create(sizeof(Later), 0), FANFOLD_OK);
  EXPECT_EQ(create(sizeof(Later), 1), FANFOLD_INVALID_ARGUMENT);
  EXPECT_EQ(create(4, 0), FANFOLD_INVALID_ARGUMENT);
}

}  // namespace
}  // namespace fanfold::tests
