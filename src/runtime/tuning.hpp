// The numbers behind automatic configuration. docs/performance.md has what they achieve.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>

#include "protocol/backend.hpp"

namespace fanfold {

inline constexpr int kPlanningWarps = 32;

struct Tuning {
  /// Per SM. The back end divides shared memory among them, and uses fewer if it is short.
  int warps;
  protocol::Cutting cutting;
  int experiment;
};

/// `max_sms` is the most that any rank of the group has, so all ranks get the same answer.
inline Tuning tuning_for(bool on_gpu, protocol::Operation operation, int max_sms) {
  Tuning tuning{1, {0, 8, 4, 16, 256 << 10, 1}, 0};
  if (on_gpu && operation == protocol::Operation::kFanOut) {
    tuning = {16, {0, 8, 8, 16, 256 << 10, 2}, 0};
  } else if (on_gpu) {
    tuning = {32, {0, 6, 8, 16, 256 << 10, 1}, 0};
  }
  tuning.cutting.workers = tuning.warps * max_sms;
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
  /// Called before each launch that moves rows.
  std::function<void(protocol::Operation, Tuning&)> retune;
  /// Makes the back end of a rank of a local group.
  std::function<std::unique_ptr<protocol::Backend>(int rank)> make_backend;
};

}  // namespace fanfold
