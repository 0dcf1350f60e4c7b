#include "runtime/checks.hpp"

#include <algorithm>

#include "runtime/text.hpp"

namespace fanfold {
namespace {

template <class Name>
void require_range(const Name& name, std::int64_t value, std::int64_t low, std::int64_t high) {
  require(value >= low && value <= high, name, " is ", value, "; it must be from ", low, " to ",
          high);
}

std::uintptr_t address(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

}  // namespace

void check_group(int num_ranks, const GroupOptions& options) {
  constexpr std::chrono::hours kLongestTimeout{24 * 365};
  require_range("the number of ranks", num_ranks, 1, kMaxRanks);
  require_range("window_bytes", options.window_bytes, kMinWindowBytes, kMaxWindowBytes);
  require(options.sms.value_or(1) >= 1, "sms is ", options.sms.value_or(1), "; it must be positive");
  require(options.timeout.count() > 0 && options.timeout <= kLongestTimeout, "timeout is ",
          options.timeout.count(), " s; it must be positive and at most a year");
}

void check_routing(const Routing& routing, int num_ranks) {
  require_range("num_experts", routing.num_experts, 1, kMaxExperts);
  require(routing.num_experts % num_ranks == 0, routing.num_experts,
          " experts cannot be divided evenly among ", num_ranks, " ranks");
  if (routing.kind == RoutingKind::kMap) {
    require(routing.num_columns == routing.num_experts, "the routing map has ", routing.num_columns,
            " columns for ", routing.num_experts, " experts");
  } else {
    require_range("top-k", routing.num_columns, 0, kMaxTopK);
  }
  const auto top_k = std::clamp<std::int64_t>(routing.num_columns, 1, kMaxTopK);
  require_range("the number of tokens", routing.num_tokens, 0, (kMaxRows - kMaxTopK) / top_k);
  require(routing.data != nullptr || routing.num_tokens * routing.num_columns == 0,
          "the routing is a null pointer");
}

void check_plan_options(const PlanOptions& options) {
  require_range("pad_multiple", options.pad_multiple, 1, kMaxPadMultiple);
  require_range("capacity", options.capacity.value_or(0), 0, kMaxRows);
}

void check_formats(std::span<const RowFormat> formats) {
  require_range("the number of arrays", std::ssize(formats), 0, kMaxPayloads);
  for (const RowFormat& format : formats) {
    require_range("the row width in bytes", format.row_bytes, 0, kMaxRowBytes);
  }
}

void check_payload(const Payload& payload, std::int64_t from_rows, std::int64_t to_rows) {
  check_formats({&payload.format, 1});
  const std::int64_t row_bytes = payload.format.row_bytes;
  const std::int64_t pitch = payload.from_pitch.value_or(row_bytes);
  require(pitch >= 0, "the input's pitch is negative");
  require(payload.from != nullptr || from_rows * row_bytes == 0, "the input is a null pointer");
  require(payload.to != nullptr || to_rows * row_bytes == 0, "the output is a null pointer");
  if (from_rows * row_bytes == 0 || to_rows == 0) return;
  require(address(payload.from) >= address(payload.to) + to_rows * row_bytes ||
              address(payload.to) >= address(payload.from) + (from_rows - 1) * pitch + row_bytes,
          "the input and the output overlap");
}

void check_summable(const Payload& payload) {
  const DType dtype = payload.format.dtype;
  require(dtype == DType::kBFloat16 || dtype == DType::kFloat16 || dtype == DType::kFloat32,
          "combine sums bfloat16, float16 and float32, not ", dtype_name(dtype));
  const std::uintptr_t bits = address(payload.from) | address(payload.to) |
                              payload.format.row_bytes | payload.from_pitch.value_or(0);
  require(bits % dtype_bytes(dtype) == 0, "rows are not aligned to their ", dtype_name(dtype),
          " elements");
}

}  // namespace fanfold
