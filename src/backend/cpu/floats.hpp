// Conversions to and from FP32, free of branches so that loops over them vectorise.
#pragma once

#include <bit>
#include <cstdint>

#include "common/quantising.hpp"

namespace fanfold::cpu {

using protocol::pick;

struct Float32 {
  using Bits = float;
  static float widen(float value) { return value; }
  static float narrow(float value) { return value; }
};

struct BFloat16 {
  using Bits = std::uint16_t;
  static float widen(Bits bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }
  static Bits narrow(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return static_cast<Bits>(pick(protocol::is_nan(value), 0x7FFF, nearest_even));
  }
};

struct Float16 {
  using Bits = std::uint16_t;
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;
  /// In [0.5, 1) the last place of an FP32 value is that of an FP16 subnormal.
  static constexpr float kSubnormalBase = 0.5F;
  static constexpr auto kSubnormalBaseBits = std::bit_cast<std::uint32_t>(kSubnormalBase);

  static float widen(Bits bits) {
    const std::uint32_t magnitude = bits & 0x7FFFU;
    const std::uint32_t normal =
        (magnitude << 13) + pick(magnitude >= 0x7C00, 2 * kRebias, kRebias);
    const float subnormal = std::bit_cast<float>(kSubnormalBaseBits | magnitude) - kSubnormalBase;
    return std::bit_cast<float>(
        (bits & 0x8000U) << 16 |
        pick(magnitude < 0x400, std::bit_cast<std::uint32_t>(subnormal), normal));
  }

  static Bits narrow(float value) {
    constexpr std::uint32_t kInfinity = 0x7C00;
    const std::uint32_t sign = std::bit_cast<std::uint32_t>(value) >> 16 & 0x8000;
    return static_cast<Bits>(pick(protocol::is_nan(value), 0x7FFF,
                                  sign | protocol::narrow_magnitude<10, 15>(value, kInfinity)));
  }
};

}  // namespace fanfold::cpu
