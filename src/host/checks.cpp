#include "host/checks.hpp"

#include <algorithm>

#include "common/quantising.hpp"
#include "common/text.hpp"

namespace fanfold {
namespace {

void require_range(const char* name, std::int64_t value, std::int64_t low, std::int64_t high) {
  require(value >= low && value <= high, name, " is ", value, "; it must be from ", low, " to ",
          high);
}

std::uintptr_t address(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

void require_aligned(const Payload& payload, int alignment, const char* purpose) {
  const std::uintptr_t bits =
      address(payload.from) | payload.format.row_bytes | payload.from_pitch.value_or(0);
  require(bits % alignment == 0 && address(payload.to) % std::min(alignment, 4) == 0, "rows ",
          purpose, " must be aligned to ", alignment, " bytes");
}

/// `from_rows` are read, and `to_bytes` written.
void check_arrays(const Payload& payload, std::int64_t from_rows, std::int64_t to_bytes) {
  const std::int64_t row_bytes = payload.format.row_bytes;
  const std::int64_t pitch = payload.from_pitch.value_or(row_bytes);
  require(pitch >= 0, "the input's pitch is negative");
  require(payload.from != nullptr || from_rows * row_bytes == 0, "an input is a null pointer");
  require(payload.to != nullptr || to_bytes == 0, "an output is a null pointer");
  if (from_rows * row_bytes == 0 || to_bytes == 0) return;
  require(address(payload.from) >= address(payload.to) + to_bytes ||
              address(payload.to) >= address(payload.from) + (from_rows - 1) * pitch + row_bytes,
          "an input and the output overlap");
}

void check_quantising(const Exchange& exchange) {
  const RowFormat format = exchange.payloads.front().format;
  require(format.dtype == DType::kBFloat16, "only bfloat16 can be quantised, not ",
          dtype_name(format.dtype));
  require(format.row_bytes / 2 % protocol::kQuantisedMultiple == 0, "rows to quantise have ",
          format.row_bytes / 2, " elements, which is not a multiple of ",
          protocol::kQuantisedMultiple);
  require((exchange.quantise.format == Quantisation::kNvFp4) ==
              (exchange.quantise.global_scale != nullptr),
          "nvfp4 needs a global scale, and no other format takes one");
  require(exchange.payloads.front().to_layout == WordLayout::kRows,
          "quantised elements lie in rows");
}

}  // namespace

void check_topology(const Topology& topology) {
  const auto [rank, num_ranks, domain_size] = topology;
  require_range("the number of ranks in a domain (domain_size)", domain_size, 1, kMaxRanks);
  require_range("the number of ranks", num_ranks, 1, kMaxGroupRanks);
  require(num_ranks % domain_size == 0, "domain_size is ", domain_size, ", which does not divide ",
          num_ranks, " ranks");
  require(rank >= 0 && rank < num_ranks, "there is no rank ", rank, " among ", num_ranks);
}

void check_group(int num_ranks, const GroupOptions& options) {
  constexpr std::chrono::hours kLongestTimeout{24 * 365};
  check_topology({0, num_ranks, options.domain_size.value_or(1)});
  require(options.mask == nullptr || options.domain_size.value_or(num_ranks) == num_ranks,
          "only a group of one domain can mask ranks, since NCCL cannot go on without one");
  require_range("window_bytes", options.window_bytes, kMinWindowBytes, kMaxWindowBytes);
  require(options.sms.value_or(1) >= 1, "sms is ", options.sms.value_or(1),
          "; it must be positive");
  require(options.timeout.count() > 0 && options.timeout <= kLongestTimeout, "timeout is ",
          options.timeout.count(), " s; it must be positive and at most a year");
}

void check_planning(const Routing& routing, const PlanOptions& options, int num_ranks) {
  require_range("num_experts", routing.num_experts, 1, kMaxExperts);
  const bool is_placed = options.placement.num_slots != 0;
  const std::int64_t segments = is_placed ? options.placement.num_slots : routing.num_experts;
  require_range("the number of slots", segments, routing.num_experts, kMaxExperts);
  require(segments % num_ranks == 0, segments, is_placed ? " slots" : " experts",
          " cannot be divided evenly among ", num_ranks, " ranks",
          is_placed ? "" : " without a placement");
  require(!is_placed || options.layout != Layout::kByToken,
          "the layout by token takes no placement");

  if (routing.kind == RoutingKind::kMap) {
    require(routing.num_columns == routing.num_experts, "the routing map has ", routing.num_columns,
            " columns for ", routing.num_experts, " experts");
  } else {
    require_range("top-k", routing.num_columns, 0, kMaxTopK);
  }
  const auto top_k = std::clamp<std::int64_t>(routing.num_columns, 1, kMaxTopK);
  require_range("the number of tokens", routing.num_tokens, 0, kMaxRows / top_k);

  require_range("pad_multiple", options.pad_multiple, 1, kMaxPadMultiple);
  const bool is_strided = options.layout == Layout::kStrided;
  require(options.capacity || !is_strided, "the strided layout needs a capacity per expert");
  require_range("capacity", options.capacity.value_or(0), 0,
                kMaxRows / (is_strided ? segments / num_ranks : 1));
}

void check_formats(const Exchange& exchange, Layout layout) {
  const std::int64_t count = std::ssize(exchange.payloads) + (exchange.quantises() ? 1 : 0);
  require(count <= kMaxPayloads, "a call moves at most ", kMaxPayloads, " arrays, not ", count);
  for (const Payload& payload : exchange.payloads) {
    require_range("the row width in bytes", payload.format.row_bytes, 0, kMaxRowBytes);
    require(payload.to_layout == WordLayout::kRows ||
                (payload.format.row_bytes % 4 == 0 &&
                 exchange.operation == protocol::Operation::kFanOut),
            "only dispatch scatters rows, and only those of whole 4-byte words");
  }
  require_range("the array of a backward call", exchange.lineage.array.value_or(0), 0,
                kMaxPayloads);
  if (exchange.quantises() && !exchange.payloads.empty()) check_quantising(exchange);
  const bool per_choice = exchange.weights != nullptr || exchange.values.from != nullptr ||
                          exchange.values.to != nullptr || exchange.invariant;
  require(
      !per_choice || layout != Layout::kByToken,
      "weights, values and invariant sums need a row per choice, which the layout by token lacks");
}

void check_exchange(const Exchange& exchange, const Plan& plan, Layout layout) {
  require(!exchange.payloads.empty(), "a call moves at least one array");
  check_formats(exchange, layout);
  const std::int64_t from_rows = exchange.folds() ? plan.num_rows() : plan.num_tokens();
  const std::int64_t to_rows = exchange.folds() ? plan.num_tokens() : plan.num_rows();
  const Payload& first = exchange.payloads.front();
  for (const Payload& payload : exchange.payloads) {
    const bool narrows = exchange.quantises() && &payload == &first;
    const int shrinks =
        narrows ? 2 * protocol::describe(exchange.quantise.format).elements_per_byte : 1;
    check_arrays(payload, from_rows, to_rows * payload.format.row_bytes / shrinks);
    if (payload.to_layout != WordLayout::kRows) require_aligned(payload, 4, "to scatter");
  }
  if (exchange.quantises()) {
    require_aligned(first, 16, "to quantise");
    require(address(exchange.quantise.scales) % 4 == 0 &&
                (exchange.quantise.scales != nullptr || to_rows * first.format.row_bytes == 0),
            "quantising needs an output for the scales, aligned to 4 bytes");
  }
  if (exchange.operation == protocol::Operation::kFanOut) return;

  const DType dtype = first.format.dtype;
  require(dtype == DType::kBFloat16 || dtype == DType::kFloat16 || dtype == DType::kFloat32,
          "combine sums bfloat16, float16 and float32, not ", dtype_name(dtype));
  require_aligned(first, dtype_bytes(dtype), "to sum");
  const auto check_beside = [&](const void* array) {
    const Payload beside{first.format, array, first.to};
    check_arrays(beside, to_rows, to_rows * first.format.row_bytes);
    require_aligned(beside, dtype_bytes(dtype), "to sum");
  };
  if (exchange.weights != nullptr) {
    const Payload weights{{DType::kFloat32, plan.num_columns() * 4}, exchange.weights, first.to};
    check_arrays(weights, to_rows, to_rows * first.format.row_bytes);
  }
  if (exchange.folds() && exchange.values.from != nullptr) {
    const Payload values{{DType::kFloat32, 4}, exchange.values.from, first.to};
    check_arrays(values, from_rows, to_rows * first.format.row_bytes);
  }
  if (!exchange.folds()) check_beside(exchange.forward_rows);
  for (const void* addend : exchange.addends) {
    if (addend != nullptr) check_beside(addend);
  }
}

}  // namespace fanfold
