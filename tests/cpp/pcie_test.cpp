// A GPU rank and a CPU rank in one group, with all memory pinned on the host. It is the only test
// in which two processors exchange rows over a link. --gtest_repeat soaks it, with new values each
// time.
#include <pthread.h>

#include <csignal>
#include <memory_resource>
#include <thread>

#include "backend/cuda/backend.hpp"
#include "backend/cuda/runtime.hpp"
#include "host/tuning.hpp"
#include "scenario.hpp"
#include "threads.hpp"

namespace fanfold::tests {
namespace {

/// While it lives, the scenario's arrays are pinned.
class PinnedArrays final : public std::pmr::memory_resource {
 public:
  PinnedArrays() { std::pmr::set_default_resource(this); }
  PinnedArrays(const PinnedArrays&) = delete;
  PinnedArrays& operator=(const PinnedArrays&) = delete;
  ~PinnedArrays() override { std::pmr::set_default_resource(nullptr); }

 private:
  static constexpr std::size_t kBytes = 1 << 28;
  static constexpr std::size_t kAlignment = 16;

  void* do_allocate(std::size_t size, std::size_t /*alignment*/) override {
    return pool_.allocate(size, kAlignment);
  }
  void do_deallocate(void* data, std::size_t size, std::size_t /*alignment*/) override {
    pool_.deallocate(data, size, kAlignment);
  }
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }

  // All at once, since pinning may wait for a kernel that waits for the CPU.
  std::shared_ptr<void> memory_ = gpu::allocate_mapped_memory(kBytes);
  std::pmr::monotonic_buffer_resource arena_{memory_.get(), kBytes,
                                             std::pmr::null_memory_resource()};
  std::pmr::synchronized_pool_resource pool_{
      {.max_blocks_per_chunk = 4, .largest_required_pool_block = 1 << 22}, &arena_};
};

/// A GPU's signal wakes no sleeping thread, so this keeps interrupting the one that makes it.
std::jthread keep_awake() {
  std::signal(SIGUSR1, [](int) {});
  return std::jthread([sleeper = pthread_self()](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      pthread_kill(sleeper, SIGUSR1);
      std::this_thread::sleep_for(std::chrono::microseconds(10));
    }
  });
}

void play_over_pcie(const Scenario& scenario, int gpu_rank, bool bulk_copies) {
  constexpr int kSms = 2;
  const auto memory = gpu::allocate_mapped_memory(2 * kMinWindowBytes);
  const std::array<void*, 2> windows{memory.get(),
                                     static_cast<std::byte*>(memory.get()) + kMinWindowBytes};
  AllGather all_gather(2);
  expect_exact(2, [&](int rank) {
    Overrides overrides;
    overrides.retune = [](protocol::Operation operation, Tuning& tuning) {
      tuning = tuning_for({true, kSms, kSms}, operation, false);
    };
    if (rank == gpu_rank) {
      overrides.make_backend = [](int) { return std::move(gpu::make_backends(1, {.gpu = 0})[0]); };
    }
    Group group(all_gather.of(rank), windows,
                {.sms = rank == gpu_rank ? kSms : 1,  // only this thread is kept awake
                 .timeout = std::chrono::seconds(5),
                 .window_bytes = kMinWindowBytes,
                 .bulk_copies = bulk_copies,
                 .overrides = &overrides});
    const std::jthread waker = rank == gpu_rank ? std::jthread() : keep_awake();
    return scenario.play(group);
  });
}

/// The most tokens, and whether the GPU uses bulk copies.
using Pcie = testing::TestWithParam<std::tuple<int, bool>>;

TEST_P(Pcie, AGpuRankAndACpuRankExchangeExactRows) {
  int gpus = 0;
  if (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) GTEST_SKIP() << "needs a CUDA GPU";
  static unsigned seed = 0;
  const auto [most_tokens, bulk_copies] = GetParam();
  const PinnedArrays pinned;
  for (const int gpu_rank : {0, 1}) {
    const Scenario scenario(
        ++seed, {.ranks = 2, .steps = 100, .most_tokens = most_tokens, .most_width = 600});
    play_over_pcie(scenario, gpu_rank, bulk_copies);
  }
}

// Small batches take the direct path, and large ones go round the ring.
INSTANTIATE_TEST_SUITE_P(, Pcie, testing::Combine(testing::Values(8, 600), testing::Bool()));

}  // namespace
}  // namespace fanfold::tests
