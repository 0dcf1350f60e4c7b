// The narrow number formats: their sizes, their scales and their rounding.
#pragma once

#include <cfloat>
#include <cstdint>

#include "common/portable.hpp"
#include "fanfold/payload.hpp"

namespace fanfold::protocol {

struct NarrowFormat {
  int block_elements;
  int elements_per_byte;
  int scale_bytes;

  [[nodiscard]] FANFOLD_HD constexpr std::int64_t scales_bytes(std::int64_t elements) const {
    return ceil_div<std::int64_t>(elements, block_elements) * scale_bytes;
  }
};

/// Rows to quantise are a multiple of this many elements.
inline constexpr int kQuantisedMultiple = 16;

FANFOLD_HD constexpr NarrowFormat describe(Quantisation format) {
  if (format == Quantisation::kNvFp4) return {16, 2, 1};
  if (format == Quantisation::kMxFp8) return {32, 1, 1};
  return {128, 1, format == Quantisation::kBlockFp8Ue8m0 ? 1 : 4};
}

FANFOLD_WORK std::uint32_t bits_of(float value) { return stdlib::bit_cast<std::uint32_t>(value); }
FANFOLD_WORK float float_of(std::uint32_t bits) { return stdlib::bit_cast<float>(bits); }

/// Picks by masks: compilers will not turn a choice between float results into a vector blend.
FANFOLD_WORK std::uint32_t pick(bool first, std::uint32_t a, std::uint32_t b) {
  const std::uint32_t mask = 0U - static_cast<std::uint32_t>(first);
  return (a & mask) | (b & ~mask);
}

/// The magnitude of `value` in a small float type, rounded to nearest even, and at most `largest`.
template <int kMantissaBits, int kBias>
FANFOLD_WORK std::uint32_t narrow_magnitude(float value, std::uint32_t largest) {
  constexpr int kLost = 23 - kMantissaBits;
  constexpr std::uint32_t kLeastNormal = (128 - kBias) << 23;
  // Adding this leaves a subnormal's mantissa in the lowest bits, rounded by the addition.
  constexpr std::uint32_t kSubnormalBase = (128 - kBias + kLost) << 23;
  const std::uint32_t magnitude = bits_of(value) & 0x7FFFFFFF;
  const std::uint32_t normal =
      (magnitude - ((127U - kBias) << 23) + (1U << (kLost - 1)) - 1 + (magnitude >> kLost & 1)) >>
      kLost;
  const std::uint32_t subnormal =
      bits_of(float_of(magnitude) + float_of(kSubnormalBase)) - kSubnormalBase;
  return least(pick(magnitude < kLeastNormal, subnormal, normal), largest);
}

FANFOLD_WORK bool is_nan(float value) { return (bits_of(value) & 0x7FFFFFFF) > 0x7F800000; }

FANFOLD_WORK std::uint32_t to_e4m3(float value) {
  return pick(is_nan(value), 0x7F,
              (bits_of(value) >> 24 & 0x80) | narrow_magnitude<3, 7>(value, 0x7E));
}

/// E2M1 has no NaN, which becomes 6 as it does in CUDA.
FANFOLD_WORK std::uint32_t to_e2m1(float value) {
  return pick(is_nan(value), 7, (bits_of(value) >> 28 & 8) | narrow_magnitude<1, 1>(value, 7));
}

/// Subnormals are left out, since quantising needs the reciprocal.
FANFOLD_HD constexpr bool is_valid_global_scale(float scale) {
  return scale >= FLT_MIN && scale <= FLT_MAX;
}

struct BlockScale {
  /// What elements are multiplied by.
  float factor;
  std::uint32_t stored;
};

/// `amax` is the block's largest magnitude, leaving out NaN.
FANFOLD_WORK BlockScale scale_block(Quantisation format, float amax, float global_scale) {
  constexpr float kLargestE4M3 = 448;
  constexpr float kLargestE2M1 = 6;
  constexpr float kLeastAmax = 1e-4F;
  constexpr std::uint32_t kMantissa = (1U << 23) - 1;
  constexpr std::uint32_t kHalfLeastNormal = 1U << 22;

  if (format == Quantisation::kNvFp4) {
    const std::uint32_t stored = to_e4m3(amax * (global_scale * (1 / kLargestE2M1)));
    // Exact for subnormals too, since FP32's own are scaled alike.
    const float scale = float_of(stored << 20) * 0x1p120F;
    return {least(1 / (scale * (1 / global_scale)), FLT_MAX), stored};
  }
  if (format != Quantisation::kMxFp8) amax = most(amax, kLeastAmax);
  const std::uint32_t exact = bits_of(amax * (1 / kLargestE4M3));
  if (format == Quantisation::kBlockFp8) return {kLargestE4M3 / amax, exact};

  const std::uint32_t exponent = exact <= kHalfLeastNormal ? 0 : (exact + kMantissa) >> 23;
  if (format == Quantisation::kMxFp8) {
    return exponent >= 254 ? BlockScale{float_of(kHalfLeastNormal), 254}
                           : BlockScale{float_of((254 - exponent) << 23), exponent};
  }
  return {exponent == 255 ? 0 : float_of((254 - exponent) << 23),
          format == Quantisation::kBlockFp8Ue8m0 ? exponent : exponent << 23};
}

}  // namespace fanfold::protocol
