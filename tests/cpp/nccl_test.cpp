// Processes that bring their own ncclComm_t, and let the library share their GPU memory.
#include <gtest/gtest.h>
#include <nccl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <iostream>
#include <numeric>

#include "backend/cuda/runtime.hpp"
#include "fanfold/fanfold.hpp"

namespace fanfold::tests {
namespace {

constexpr int kRanks = 4;
constexpr int kNoGpu = 77;

/// In memory that the processes inherit.
struct Table {
  pthread_barrier_t barrier;
  std::array<std::byte, 1 << 16> bytes;
};

Bootstrap bootstrap_on(Table& table, int rank) {
  return {rank, kRanks, [&table, rank](std::span<const std::byte> mine, std::span<std::byte> all) {
            std::ranges::copy(mine, table.bytes.begin() + rank * std::ssize(mine));
            pthread_barrier_wait(&table.barrier);
            std::copy_n(table.bytes.begin(), all.size(), all.begin());
            pthread_barrier_wait(&table.barrier);
          }};
}

template <class T>
std::shared_ptr<void> upload(const std::vector<T>& values) {
  const std::size_t num_bytes = values.size() * sizeof(T);
  auto memory = gpu::allocate_device_memory(static_cast<std::int64_t>(num_bytes));
  gpu::check(cudaMemcpy(memory.get(), values.data(), num_bytes, cudaMemcpyDefault), "copy");
  return memory;
}

/// Every token goes to every rank, and so comes back as a multiple of itself.
bool round_trip(Group& group) {
  constexpr std::int64_t kTokens = 500;
  constexpr std::int64_t kWidth = 1024;
  std::vector<float> x(kTokens * kWidth);
  std::iota(x.begin(), x.end(), static_cast<float>(group.rank()));
  std::vector<std::int32_t> ids(kTokens * kRanks);
  for (int i = 0; i < std::ssize(ids); ++i) ids[i] = i % kRanks;
  const auto tokens = upload(x);
  const auto choices = upload(ids);
  const Routing routing{RoutingKind::kInt32Ids, choices.get(), kTokens, kRanks, kRanks};
  const auto storage = gpu::allocate_device_memory(group.plan_bytes(routing, {}));
  const Plan plan = group.plan(routing, {}, storage.get(), nullptr);
  const RowFormat format{DType::kFloat32, kWidth * 4};
  const auto rows = gpu::allocate_device_memory(plan.num_rows() * format.row_bytes);
  const std::array payloads{Payload{format, tokens.get(), rows.get()}};
  group.dispatch(plan, {payloads}, nullptr);
  group.combine(plan, {{format, rows.get(), tokens.get()}}, nullptr);
  group.check(nullptr);
  std::vector<float> y(x.size());
  gpu::check(cudaMemcpy(y.data(), tokens.get(), y.size() * 4, cudaMemcpyDefault), "copy");
  return std::ranges::equal(y, x, {}, {}, [](float value) { return kRanks * value; });
}

int run_rank(const Bootstrap& bootstrap) {
  // NOLINTBEGIN(concurrency-mt-unsafe): the process has one thread so far
  setenv("NCCL_HOSTID", std::to_string(bootstrap.rank).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_NET", "Socket", 1);
  // NOLINTEND(concurrency-mt-unsafe)
  int gpus = 0;
  if (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) return kNoGpu;
  ncclUniqueId id{};
  if (bootstrap.rank == 0) ncclGetUniqueId(&id);
  ncclComm_t own = nullptr;
  if (ncclCommInitRank(&own, kRanks, bootstrap.gather(id)[0], bootstrap.rank) != ncclSuccess) {
    return EXIT_FAILURE;
  }
  bool is_exact = true;
  for (const std::optional<int> size : {std::optional<int>(), std::optional(2)}) {
    Group group(bootstrap, {.gpu = 0,
                            .timeout = std::chrono::seconds(20),
                            .window_bytes = 4 << 20,
                            .domain_size = size,
                            .nccl = own});
    is_exact &= round_trip(group) && group.domain_size() == size.value_or(kRanks) &&
                (group.network_bytes() > 0) == size.has_value();
  }
  return is_exact && ncclCommDestroy(own) == ncclSuccess ? EXIT_SUCCESS : EXIT_FAILURE;
}

TEST(Nccl, AGroupLeavesTheUsersCommunicatorWhole) {
  auto& table = *static_cast<Table*>(
      mmap(nullptr, sizeof(Table), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  pthread_barrierattr_t between_processes;
  pthread_barrierattr_init(&between_processes);
  pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&table.barrier, &between_processes, kRanks);
  for (int rank = 0; rank < kRanks; ++rank) {
    if (fork() != 0) continue;
    alarm(100);
    try {
      std::_Exit(run_rank(bootstrap_on(table, rank)));
    } catch (const std::exception& error) {
      std::cerr << error.what() << '\n';
      std::_Exit(EXIT_FAILURE);
    }
  }
  std::array<int, kRanks> statuses{};
  for (int& status : statuses) wait(&status);
  if (WEXITSTATUS(statuses[0]) == kNoGpu) GTEST_SKIP() << "needs a CUDA GPU";
  EXPECT_EQ(statuses, (std::array<int, kRanks>{}));
}

}  // namespace
}  // namespace fanfold::tests
