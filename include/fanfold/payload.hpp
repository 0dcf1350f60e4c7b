// The arrays that a call moves.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace fanfold {

/// Dispatch only checks that ranks agree on the type. Combine sums kBFloat16, kFloat16 and kFloat32.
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
};

/// The type's name as PyTorch spells it.
std::string_view dtype_name(DType dtype);
int dtype_bytes(DType dtype);
/// The type of that name, or kBytes.
DType dtype_from_name(std::string_view name);

struct RowFormat {
  DType dtype = DType::kBytes;
  std::int64_t row_bytes = 0;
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

}  // namespace fanfold
