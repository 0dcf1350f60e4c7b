// The numbers behind automatic configuration. docs/performance.md has what they achieve.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>

#include "backend/backend.hpp"

namespace fanfold {

inline constexpr int kPlanningWarps = 16;
inline constexpr int kDirectWarps = 16;
/// The direct path has no pipeline, so beyond this many bytes the ring is quicker.
inline constexpr std::int64_t kDirectTokenBytes = 9 << 18;
inline constexpr std::int64_t kDirectPartialBytes = 16 << 20;

inline constexpr std::chrono::seconds kLeastTimeToConnect{60};

struct Tuning {
  /// Per SM. The back end divides shared memory among them, and uses fewer if it is short.
  int warps;
  protocol::Cutting cutting;
};

struct Load {
  bool on_gpu;
  /// The most that any rank has.
  int sms;
  /// Those of all ranks on this device.
  int busy_sms;
};

/// Depends only on what ranks share. The entries come from benchmarks/sweep on an H100.
inline Tuning tuning_for(const Load& load, protocol::Operation operation, bool quantises) {
  // This many SMs at their own limit use up the memory's bandwidth.
  constexpr int kMemoryBoundSms = 48;
  // workers, slack, least and most slots, item bytes plain and lent, part split
  constexpr Tuning kCpu{1, {0, 8, 4, 16, 256 << 10, 256 << 10, 1}};
  // SM-bound: large items make signals rare, and sums need many warps to hide their latency.
  constexpr Tuning kCopying{16, {0, 8, 8, 16, 256 << 10, 256 << 10, 2}};
  constexpr Tuning kSumming{28, {0, 4, 6, 16, 384 << 10, 384 << 10, 1}};
  // Filling is slow when it quantises, so more workers share each chunk.
  constexpr Tuning kQuantising{28, {0, 4, 6, 16, 384 << 10, 384 << 10, 4}};
  // Memory-bound: few workers and small items keep the ring in L2.
  constexpr Tuning kMemoryBound{8, {0, 4, 8, 16, 32 << 10, 64 << 10, 1}};

  Tuning tuning = operation == protocol::Operation::kFanOut ? kCopying : kSumming;
  if (quantises) tuning = kQuantising;
  if (load.busy_sms > kMemoryBoundSms) tuning = kMemoryBound;
  if (!load.on_gpu) tuning = kCpu;
  tuning.cutting.workers = tuning.warps * load.sms;
  return tuning;
}

/// The fewest SMs that should fill the GPU's link, or a fair share of the CPU.
inline int default_sms(protocol::Hardware hardware, int num_ranks) {
  if (hardware.compute_capability == 0) return std::clamp(hardware.num_sms / num_ranks, 1, 4);
  // What one SM feeds the link, by the SM cost measured on an H100.
  constexpr int kGigabytesPerSecondPerSm = 27;
  const int major = hardware.compute_capability / 10;
  int link_gigabytes_per_second = 64;  // PCIe 5
  if (hardware.compute_capability == 80) link_gigabytes_per_second = 300;
  if (major == 9) link_gigabytes_per_second = 450;
  if (major == 10) link_gigabytes_per_second = 900;
  return protocol::ceil_div(link_gigabytes_per_second, kGigabytesPerSecondPerSm);
}

/// Reaches what no user needs to, for tests and for tuning.
struct Overrides {
  std::uint64_t calls_made = 0;
  std::chrono::milliseconds least_time_to_connect = kLeastTimeToConnect;
  /// Called before each launch that moves rows.
  std::function<void(protocol::Operation, Tuning&)> retune = nullptr;
  /// Makes the back end of a rank of a local group.
  std::function<std::unique_ptr<protocol::Backend>(int rank)> make_backend = nullptr;
};

}  // namespace fanfold
