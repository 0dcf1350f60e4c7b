// The arrays that a call moves.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "fanfold/limits.hpp"

namespace fanfold {

/// Dispatch only checks that ranks agree on the type. Combine sums kBFloat16, kFloat16 and
/// kFloat32.
enum class DType : std::uint8_t {
  kBytes,  // any type that is not listed
  kBFloat16,
  kFloat16,
  kFloat32,
  kFloat64,
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat8E8M0,
  kFloat4Pair,
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kComplex64,
  kComplex128,
  kComplex32,
  kFloat8E4M3Fnuz,
  kFloat8E5M2Fnuz,
};

/// The type's name as PyTorch spells it.
std::string_view dtype_name(DType dtype);
int dtype_bytes(DType dtype);
/// The type of that name, or kBytes.
DType dtype_from_name(std::string_view name);

struct RowFormat {
  DType dtype = DType::kBytes;
  std::int64_t row_bytes = 0;
  /// Tells apart the types that travel as kBytes. Ranks compare it.
  std::uint16_t type_id = 0;
};

/// Where the 4-byte words of an output's rows go. Layouts other than kRows are for scales.
enum class WordLayout : std::uint8_t {
  kRows,
  /// Word j of all rows together. The rows are rounded up to 4, or are those of one strided
  /// segment.
  kColumns,
  /// Tiles of 128 rows by one word, as block-scaled GEMMs read them. Rows are rounded up to 128.
  kSwizzled,
};

/// An input and the output that it becomes: tokens to rows in dispatch, rows to tokens in combine.
/// A pointer may be null when its array is empty. The two must not overlap.
struct Payload {
  RowFormat format;
  const void* from = nullptr;
  /// Contiguous.
  void* to = nullptr;
  /// Bytes from one input row to the next, if that is not `row_bytes`.
  std::optional<std::int64_t> from_pitch = std::nullopt;
  WordLayout to_layout = WordLayout::kRows;
  /// Set if its width follows top-k. Planning then leaves the width out when ranks compare calls,
  /// so that they can settle on `Plan::max_top_k` before they dispatch.
  bool follows_top_k = false;
};

/// One number per choice that travels with the rows, such as a router's probability.
///
/// On the owner's side the array is shaped like the routing; on the server's side it has one entry
/// per row. Places that belong to no row come out zero. A rank that wants none passes no `to`; it
/// may leave out `from` only if no rank wants them, or if it has nothing to send.
struct Values {
  const float* from = nullptr;
  float* to = nullptr;
};

enum class Quantisation : std::uint8_t {
  kNone,
  /// E4M3 elements and an FP32 scale per 128.
  kBlockFp8,
  kBlockFp8PowerOfTwo,
  /// The same powers of two, as exponent bytes.
  kBlockFp8Ue8m0,
  /// E4M3 elements and an E8M0 scale per 32.
  kMxFp8,
  /// E2M1 elements and an E4M3 scale per 16, under a global scale.
  kNvFp4,
};

/// Turns a dispatch's first payload, of BF16 tokens, into narrow rows on the owner.
struct Quantise {
  Quantisation format = Quantisation::kNone;
  void* scales = nullptr;
  WordLayout scale_layout = WordLayout::kRows;
  /// For kNvFp4, in the payload's memory. Ranks must agree on its value.
  const float* global_scale = nullptr;
};

/// Lets ranks check that a backward call belongs to the same forward call on all of them. The
/// numbers lie in the payload's memory, so a graph's replays keep them current.
struct Lineage {
  /// Where a forward call leaves its number.
  std::uint64_t* number = nullptr;
  /// For a backward call, that number, or null if the forward call is the one that made the plan.
  /// A forward call may pass a number of its own for ranks to compare, such as its layer's.
  const std::uint64_t* forward = nullptr;
  /// For a backward call, which array of the forward call it concerns.
  std::optional<int> array = std::nullopt;
};

struct Dispatch {
  std::span<const Payload> payloads;
  Values values = {};
  Quantise quantise = {};
  /// Only send. The outputs are ready, and the inputs free, after Group::receive.
  bool defer = false;
  /// Also zero the rows that a capacity leaves unused.
  bool zero_unused = false;
  Lineage lineage = {};
};

struct Combine {
  Payload payload;
  /// A factor per choice, shaped like the routing.
  const float* weights = nullptr;
  Values values = {};
  /// Contiguous arrays shaped like the output, or null. The sum begins with them.
  std::array<const void*, kMaxAddends> addends = {};
  /// Add all rows on the owner, in choice order, so that the bits do not depend on the ranks.
  bool invariant = false;
  bool defer = false;
  Lineage lineage = {};
};

}  // namespace fanfold
