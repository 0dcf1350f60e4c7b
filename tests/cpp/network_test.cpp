// Several domains, over a transport that moves a message only when both ends wait for it.
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>

#include "internode/stages/staging.hpp"
#include "scenario.hpp"
#include "threads.hpp"

namespace fanfold::tests {
namespace {

struct Wires {
  struct Ends {
    std::deque<Message> sent;
    std::deque<Message> expected;
    std::int64_t num_started = 0;
    std::int64_t num_expected = 0;
    std::int64_t num_moved = 0;
  };

  std::mutex mutex;
  std::condition_variable changed;
  /// By sender and receiver.
  std::map<std::pair<int, int>, Ends> ends;
  /// The most batches that any rank has had on their way at once.
  std::size_t most_batches = 0;
};

/// As late as the contract allows, so that a buffer that is reused too early gives a wrong result.
class LateTransport final : public Transport {
 public:
  LateTransport(Wires& wires, int rank) : wires_(wires), rank_(rank) {}

  void start(std::span<const Message> sends, std::span<const Message> receives) override {
    const std::scoped_lock lock(wires_.mutex);
    auto& batch = batches_.emplace_back();
    for (const Message& message : sends) {
      Wires::Ends& ends = wires_.ends[{rank_, message.peer}];
      ends.sent.push_back(message);
      batch.emplace_back(&ends, ++ends.num_started);
    }
    for (const Message& message : receives) {
      Wires::Ends& ends = wires_.ends[{message.peer, rank_}];
      ends.expected.push_back(message);
      batch.emplace_back(&ends, ++ends.num_expected);
    }
    wires_.most_batches = std::max(wires_.most_batches, batches_.size());
    wires_.changed.notify_all();
  }

  Progress wait_briefly() override {
    std::unique_lock lock(wires_.mutex);
    for (const auto& [ends, count] : batches_.front()) {
      while (ends->num_moved < count) {
        const auto has_both_ends = [pair = ends, count = count] {
          return std::min(pair->num_started, pair->num_expected) >= count;
        };
        if (!wires_.changed.wait_for(lock, std::chrono::milliseconds(20), has_both_ends)) {
          return Progress::kPending;
        }
        if (ends->num_moved < count) move(*ends);
      }
    }
    batches_.pop_front();
    return Progress::kDone;
  }

  void abort() override {}

 private:
  static void move(Wires::Ends& ends) {
    const Message from = ends.sent.front();
    const Message to = ends.expected.front();
    EXPECT_EQ(from.num_bytes, to.num_bytes);
    std::memcpy(to.data, from.data, std::min(from.num_bytes, to.num_bytes));
    ends.sent.pop_front();
    ends.expected.pop_front();
    ++ends.num_moved;
  }

  Wires& wires_;
  int rank_;
  std::deque<std::vector<std::pair<Wires::Ends*, std::int64_t>>> batches_;
};

/// Returns the most batches that were on their way at once.
std::size_t play_across(int domains, int domain_size, ScenarioSize size) {
#ifdef __SANITIZE_THREAD__
  // Each rank maps the windows at addresses of its own, so the sanitizer cannot see that the
  // signals in them order the reads of lent memory.
  size.lends = false;
#endif
  const Scenario scenario(domains, size);
  AllGather all_gather(size.ranks);
  Wires wires;
  expect_exact(size.ranks, [&](int rank) {
    Group group(all_gather.of(rank), {.timeout = kTimeout,
                                      .window_bytes = kMinWindowBytes,
                                      .domain_size = domain_size,
                                      .transport = std::make_shared<LateTransport>(wires, rank)});
    return scenario.play(group);
  });
  return wires.most_batches;
}

TEST(Network, SequencesOfCallsAreExactWithPiecesInFlight) {
  for (const auto& [domains, size] : {std::pair{2, 2}, {2, 4}, {4, 2}, {4, 1}}) {
    EXPECT_EQ(
        play_across(domains, size,
                    {.ranks = domains * size, .steps = 16, .most_tokens = 300, .most_width = 300}),
        3);
  }
}

TEST(Network, AGroupMayHaveMoreRanksThanADomain) {
  play_across(40, 2, {.ranks = 80, .steps = 3, .most_tokens = 20, .most_width = 8});
}

TEST(Network, WithoutATransportTheDomainsUseSockets) {
  const Scenario scenario(1, {.ranks = 6, .steps = 16, .most_tokens = 600, .most_width = 600});
  AllGather all_gather(6);
  expect_exact(6, [&](int rank) {
    Group group(all_gather.of(rank), {.timeout = kTimeout, .domain_size = 1});
    return scenario.play(group);
  });
}

TEST(Network, ASocketThatClosesNamesItsRank) {
  AllGather all_gather(3);
  expect_exact(3, [&](int rank) -> std::string {
    Group group(all_gather.of(rank), {.timeout = kTimeout, .domain_size = 1});
    if (rank == 1) return "";
    try {
      group.reject(nullptr);
      group.check(nullptr);
    } catch (const PeerTimeout& error) {
      return std::string(error.what()).starts_with("rank 1 ") ? "" : error.what();
    }
    return "no error";
  });
}

/// As an aborted NCCL kernel may, it delivers route metadata whose entries are other bytes.
class GarblingTransport final : public Transport {
 public:
  GarblingTransport(Wires& wires, int rank) : inner_(wires, rank) {}

  void start(std::span<const Message> sends, std::span<const Message> receives) override {
    // Only route metadata has its rows behind it.
    if (sends.size() == 2) {
      auto* row =
          reinterpret_cast<std::int32_t*>(static_cast<protocol::MessageHeader*>(sends[0].data) + 1);
      *row = 1;
    }
    inner_.start(sends, receives);
  }
  Progress wait_briefly() override { return inner_.wait_briefly(); }
  void abort() override {}

 private:
  LateTransport inner_;
};

TEST(Network, GarbledMetadataWritesNothingPastTheOutput) {
  AllGather all_gather(2);
  Wires wires;
  expect_exact(2, [&](int rank) -> std::string {
    Group group(all_gather.of(rank),
                {.timeout = kTimeout,
                 .domain_size = 1,
                 .transport = std::make_shared<GarblingTransport>(wires, rank)});
    const std::int32_t id = 1 - rank;
    const Routing routing{RoutingKind::kInt32Ids, &id, 1, 1, 2};
    std::vector<std::byte> storage(group.plan_bytes(routing, {.capacity = 1}));
    const float x = 1;
    std::array<float, 2> rows{};
    const std::array payloads{Payload{{DType::kFloat32, 4}, &x, rows.data()}};
    std::ignore = group.dispatch(routing, {.capacity = 1}, storage.data(), {payloads}, nullptr);
    return rows[1] == 0 ? "" : "a row was written past the capacity";
  });
}

}  // namespace
}  // namespace fanfold::tests
