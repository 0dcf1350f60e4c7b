// What only a machine with several GPUs would show, on a fake one.
#include <thread>

#include "fake_cluster.hpp"
#include "fanfold/fanfold.hpp"
#include "fanfold/shared_memory.hpp"
#include "host/tuning.hpp"
#include "threads.hpp"

namespace fanfold::tests {
namespace {

class Cluster : public testing::Test {
 protected:
  /// Gives `use` a group on each of `gpus`, on a thread that has never chosen a GPU.
  void form(const std::vector<int>& gpus, const std::function<void(Group&)>& use = nullptr) {
    AllGather all_gather(static_cast<int>(gpus.size()));
    expect_exact(static_cast<int>(gpus.size()), [&](int rank) -> std::string {
      GroupOptions own = options;
      own.gpu = gpus[rank];
      own.warn = [&](const std::string& text) { warnings.push_back(text); };
      try {
        Group group(all_gather.of(rank), own);
        domain_size = group.domain_size();
        if (use) use(group);
      } catch (const PeerTimeout&) {
        ++timeouts;
      }
      return "";
    });
  }

  void expect_one_warning(const std::string& part) const {
    ASSERT_EQ(warnings.size(), 1);
    EXPECT_NE(warnings[0].find(part), std::string::npos) << warnings[0];
  }

  FakeCluster cluster;
  GroupOptions options{.timeout = kTimeout, .window_bytes = kMinWindowBytes};
  std::vector<std::string> warnings;
  std::atomic<int> domain_size = 0;
  std::atomic<int> timeouts = 0;
};

/// Queues a round trip. No kernel runs, so any address will do.
void round_trip(Group& group, std::int64_t num_tokens) {
  alignas(16) static std::array<std::byte, 16> memory;
  void* data = memory.data();
  const Routing routing{RoutingKind::kInt32Ids, data, num_tokens, 2, group.num_ranks()};
  const RowFormat format{DType::kFloat32, 4096};
  void* rows = std::bit_cast<void*>(std::uintptr_t{1} << 40);
  const std::array payloads{Payload{format, data, rows}};
  const Plan plan =
      group.dispatch(routing, {.capacity = 4 * num_tokens}, data, {payloads}, nullptr);
  group.combine(plan, {{format, rows, data}}, nullptr);
}

TEST_F(Cluster, RanksThatShareAGpuWhileAnotherIsIdleAreWarnedOnce) {
  form({0, 0, 0, 0});
  expect_one_warning("4 ranks take turns on GPU 0 of the 8");
}

TEST_F(Cluster, RanksWithAGpuEachOrWithNoOtherAreNotWarned) {
  form({0, 1, 2, 3});
  EXPECT_EQ(domain_size, 4);
  cluster.num_gpus = 2;
  form({0, 0, 1, 1});
  EXPECT_TRUE(warnings.empty());
}

TEST_F(Cluster, NoThreadMakesAContextOnAnotherGpu) {
  options.domain_size = 2;
  form({2, 3, 4, 5}, [](Group& group) {
    std::jthread([&] { round_trip(group, 8); }).join();
    std::jthread([&] { group.check(nullptr); }).join();
    std::jthread([&] { const Group dropped = std::move(group); }).join();
  });
  EXPECT_EQ(cluster.ended, 4);
  EXPECT_EQ(cluster.contexts, (std::set{2, 3, 4, 5}));
}

TEST_F(Cluster, FabricHandlesThatCannotBeImportedGiveWayToDescriptors) {
  cluster.has_fabric = true;
  cluster.imports = [](int importer, int, bool by_fabric) { return !by_fabric || importer != 2; };
  for (const std::optional<int> size : {std::optional<int>(), std::optional(4)}) {
    options.domain_size = size;
    warnings.clear();
    form({0, 1, 2, 3});
    EXPECT_EQ(domain_size, 4);
    expect_one_warning("rank 2 failed to set up: CUDA failed to import");
  }
}

TEST_F(Cluster, MemoryThatCannotBeImportedGivesSmallerDomains) {
  cluster.has_fabric = true;
  cluster.imports = [](int importer, int owner, bool by_fabric) {
    return !by_fabric && importer / 2 == owner / 2;
  };
  form({0, 1, 2, 3, 4, 5, 6, 7});
  EXPECT_EQ(domain_size, 2);
  expect_one_warning("operation not permitted");

  cluster.imports = [](int, int, bool) { return false; };
  form({0, 1});
  EXPECT_EQ(domain_size, 1);
}

TEST_F(Cluster, GpusWithoutAtomicsAreDomainsOfTheirOwnAndTheReasonIsGiven) {
  cluster.has_atomics = [](int from, int to) { return from / 2 == to / 2; };
  AllGather all_gather(4);
  expect_exact(4, [&](int rank) {
    const Domains domains = find_domains(all_gather.of(rank), rank);
    EXPECT_EQ(domains.size, 2);
    EXPECT_EQ(domains.reason, "ranks 0 and 2 have no peer access with native atomics");
    return domains.warning;
  });
}

// NVML is loaded once in a process, and CTest gives each test its own.
TEST_F(Cluster, ADriverWithoutFabricQueriesIsNoError) {
  cluster.has_fabric = true;
  cluster.missing_symbol = "nvmlDeviceGetGpuFabricInfoV";
  form({0, 1});
  EXPECT_EQ(domain_size, 2);
}

TEST_F(Cluster, NcclThatNeverConnectsIsAbortedInTime) {
  const Overrides overrides{.least_time_to_connect = std::chrono::seconds(1)};
  options = {.timeout = std::chrono::milliseconds(1), .domain_size = 1, .overrides = &overrides};
  cluster.nccl_connects = false;
  form({0, 1});
  EXPECT_EQ(timeouts, 2);
  EXPECT_EQ(cluster.aborts, 2);
}

TEST_F(Cluster, EachRankHasOneNonBlockingCommunicatorOfItsOwn) {
  options.domain_size = 1;
  // Any use of it would crash.
  options.nccl = std::bit_cast<ncclComm*>(std::uintptr_t{8});
  form({0, 1});
  EXPECT_EQ(cluster.communicators, 2);
  EXPECT_EQ(cluster.blocking_communicators, 0);
}

TEST_F(Cluster, TheHostsMeetWithoutNcclAndACallHasOneCommitFlag) {
  options.domain_size = 1;
  form({0, 1});
  const int batches_to_connect = cluster.nccl_batches.exchange(0);
  const int flags_to_connect = cluster.commit_flags.exchange(0);
  form({0, 1}, [](Group& group) { group.reject(nullptr); });
  EXPECT_EQ(cluster.nccl_batches.exchange(0), batches_to_connect);

  cluster.commit_flags = 0;
  form({0, 1}, [](Group& group) { round_trip(group, 4000); });
  EXPECT_GT(cluster.nccl_batches, 40);
  EXPECT_EQ(cluster.commit_flags - flags_to_connect, 2 * 2);
}

TEST_F(Cluster, OnlyKernelsThatWaitForEarlierOnesAreLaunchedEarly) {
  cluster.ptx_version = 80;
  form({0, 1}, [](Group& group) { round_trip(group, 4000); });
  EXPECT_GT(cluster.launches, 0);
  EXPECT_EQ(cluster.early_launches, 0);
  cluster.ptx_version = 90;
  form({0, 1}, [](Group& group) { round_trip(group, 4000); });
  EXPECT_GT(cluster.early_launches, 0);
}

}  // namespace
}  // namespace fanfold::tests
