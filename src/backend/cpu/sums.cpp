#include "backend/cpu/sums.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "backend/cpu/floats.hpp"

// ThreadSanitizer cannot run the resolver that picks a clone.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__) && !defined(__clang__)
#define FANFOLD_CLONES [[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")]]
#else
#define FANFOLD_CLONES
#endif

namespace fanfold::cpu {
namespace {

/// Small enough that the running sums stay in the first cache.
constexpr int kBlock = 1024;

template <class T>
[[gnu::always_inline]] inline void sum_rows_as(std::span<const protocol::Term> run, int num_bytes) {
  using Bits = typename T::Bits;
  const int width = num_bytes / static_cast<int>(sizeof(Bits));
  for (int base = 0; base < width; base += kBlock) {
    const int count = std::min(kBlock, width - base);
    std::array<float, kBlock> sums;
    const Bits* first = reinterpret_cast<const Bits*>(run.front().from) + base;
    for (int i = 0; i < count; ++i) sums[i] = run.front().weight * T::widen(first[i]);
    for (const protocol::Term& term : run.subspan(1)) {
      const Bits* row = reinterpret_cast<const Bits*>(term.from) + base;
      for (int i = 0; i < count; ++i) sums[i] = std::fma(term.weight, T::widen(row[i]), sums[i]);
    }
    Bits* to = reinterpret_cast<Bits*>(run.back().to) + base;
    for (int i = 0; i < count; ++i) to[i] = T::narrow(sums[i]);
  }
}

template <class T>
[[gnu::always_inline]] inline void scale_row_as(const protocol::ScaledTerm& term, int num_bytes) {
  using Bits = typename T::Bits;
  constexpr int kDots = 64;
  const int width = num_bytes / static_cast<int>(sizeof(Bits));
  const auto* from = reinterpret_cast<const Bits*>(term.from);
  const auto* other = reinterpret_cast<const Bits*>(term.other);
  std::array<float, kDots> dots{};
  for (int base = 0; base < width; base += kDots) {
    const int count = std::min(kDots, width - base);
    for (int i = 0; i < count; ++i) {
      dots[i] = std::fma(T::widen(from[base + i]), T::widen(other[base + i]), dots[i]);
    }
  }
  *term.dot = std::accumulate(dots.begin(), dots.end(), 0.0F);
  auto* to = reinterpret_cast<Bits*>(term.to);
  const float weight = term.weight;
  for (int i = 0; i < width; ++i) to[i] = T::narrow(weight * T::widen(from[i]));
}

/// Scales block by block, then rounds many blocks in one loop, since one is too short for a vector.
template <int kElements>
[[gnu::always_inline]] inline void quantise_row_as(const protocol::Quantising& row) {
  constexpr std::uint32_t kInfinity = 0x7F80;
  const protocol::NarrowFormat format = protocol::describe(row.format);
  for (int base = 0; base < row.count; base += kBlock) {
    const int count = std::min(kBlock, row.count - base);
    std::array<std::uint16_t, kBlock> tokens{};
    std::memcpy(tokens.data(), row.from + std::ptrdiff_t{base} * 2, std::size_t{2} * count);
    std::array<float, kBlock> scaled;
    for (int first = 0; first < count; first += kElements) {
      // Magnitudes order as their bits do, and NaN lies above infinity.
      std::uint16_t amax = 0;
      for (int i = first; i < first + kElements; ++i) {
        const auto magnitude = static_cast<std::uint16_t>(tokens[i] & 0x7FFF);
        amax = std::max(amax, static_cast<std::uint16_t>(magnitude > kInfinity ? 0 : magnitude));
      }
      const auto scale = protocol::scale_block(row.format, BFloat16::widen(amax), row.global_scale);
      std::memcpy(row.scales + format.scales_bytes(base + first), &scale.stored,
                  format.scale_bytes);
      for (int i = first; i < first + kElements; ++i)
        scaled[i] = BFloat16::widen(tokens[i]) * scale.factor;
    }
    auto* elements =
        reinterpret_cast<std::uint8_t*>(row.elements) + base / format.elements_per_byte;
    if (format.elements_per_byte == 1) {
      for (int i = 0; i < count; ++i)
        elements[i] = static_cast<std::uint8_t>(protocol::to_e4m3(scaled[i]));
    } else {
      for (std::ptrdiff_t i = 0; i < count / 2; ++i) {
        elements[i] = static_cast<std::uint8_t>(protocol::to_e2m1(scaled[2 * i]) |
                                                protocol::to_e2m1(scaled[2 * i + 1]) << 4);
      }
    }
  }
}

}  // namespace

FANFOLD_CLONES void quantise_row(const protocol::Quantising& row) {
  using protocol::describe;
  if (row.format == Quantisation::kNvFp4) {
    quantise_row_as<describe(Quantisation::kNvFp4).block_elements>(row);
  } else if (row.format == Quantisation::kMxFp8) {
    quantise_row_as<describe(Quantisation::kMxFp8).block_elements>(row);
  } else {
    quantise_row_as<describe(Quantisation::kBlockFp8).block_elements>(row);
  }
}

FANFOLD_CLONES void sum_rows(DType dtype, std::span<const protocol::Term> run, int num_bytes) {
  if (dtype == DType::kBFloat16) return sum_rows_as<BFloat16>(run, num_bytes);
  if (dtype == DType::kFloat16) return sum_rows_as<Float16>(run, num_bytes);
  sum_rows_as<Float32>(run, num_bytes);
}

FANFOLD_CLONES void scale_row(DType dtype, const protocol::ScaledTerm& term, int num_bytes) {
  if (dtype == DType::kBFloat16) return scale_row_as<BFloat16>(term, num_bytes);
  if (dtype == DType::kFloat16) return scale_row_as<Float16>(term, num_bytes);
  scale_row_as<Float32>(term, num_bytes);
}

}  // namespace fanfold::cpu
