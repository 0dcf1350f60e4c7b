// Conversions to and from FP32, free of branches so that loops over them vectorise.
#pragma once

#include <bit>
#include <cstdint>

namespace fanfold::cpu {

/// Picks by masks: compilers will not turn a choice between float results into a vector blend.
inline std::uint32_t pick(bool first, std::uint32_t a, std::uint32_t b) {
  const std::uint32_t mask = 0U - static_cast<std::uint32_t>(first);
  return (a & mask) | (b & ~mask);
}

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
    return static_cast<Bits>(pick((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FFF, nearest_even));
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
    const std::uint32_t normal = (magnitude << 13) + pick(magnitude >= 0x7C00, 2 * kRebias, kRebias);
    const float subnormal = std::bit_cast<float>(kSubnormalBaseBits | magnitude) - kSubnormalBase;
    return std::bit_cast<float>(
        (bits & 0x8000U) << 16 |
        pick(magnitude < 0x400, std::bit_cast<std::uint32_t>(subnormal), normal));
  }

  static Bits narrow(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = bits & 0x7FFFFFFF;
    const std::uint32_t normal = (magnitude - kRebias + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    const std::uint32_t subnormal =
        std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + kSubnormalBase) -
        kSubnormalBaseBits;
    const std::uint32_t finite = pick(magnitude < 0x38800000, subnormal, normal);
    const std::uint32_t result = (bits >> 16 & 0x8000) | pick(magnitude < 0x47800000, finite, 0x7C00);
    return static_cast<Bits>(pick(magnitude > 0x7F800000, 0x7FFF, result));
  }
};

}  // namespace fanfold::cpu
