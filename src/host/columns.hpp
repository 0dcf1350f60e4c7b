// Lays a call's arrays side by side in a row of the window, over several launches if need be.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "common/quantising.hpp"
#include "host/exchange.hpp"

namespace fanfold {

/// The bytes of a row of scales. Those that are stored as words are padded to whole ones.
inline std::int64_t scale_row_bytes(const Quantise& quantise, std::int64_t elements) {
  const std::int64_t num_bytes = protocol::describe(quantise.format).scales_bytes(elements);
  const bool in_words =
      quantise.scale_layout != WordLayout::kRows || quantise.format == Quantisation::kBlockFp8Ue8m0;
  return in_words ? protocol::round_up<std::int64_t>(num_bytes, 4) : num_bytes;
}

class ColumnCutter {
 public:
  ColumnCutter(const Exchange& exchange, std::int64_t widest_row) : widest_row_(widest_row) {
    for (const Payload& payload : exchange.payloads) {
      const std::int64_t row_bytes = payload.format.row_bytes;
      protocol::Columns& columns = add(payload.to, row_bytes, payload.to_layout);
      columns.from = static_cast<const std::byte*>(payload.from);
      columns.from_pitch = payload.from_pitch.value_or(row_bytes);
      if (count_ > 1 || !exchange.quantises()) continue;
      const std::int64_t elements = row_bytes / 2;
      columns.num_bytes = columns.to_pitch = static_cast<std::int32_t>(
          elements / protocol::describe(exchange.quantise.format).elements_per_byte);
      add(exchange.quantise.scales, scale_row_bytes(exchange.quantise, elements),
          exchange.quantise.scale_layout);
    }
  }

  [[nodiscard]] bool is_done() const { return next_ == count_; }
  /// Bytes of each row of the current array that earlier launches moved.
  [[nodiscard]] std::int32_t taken() const { return taken_; }

  /// Fills in the next launch's columns.
  void take(protocol::Call& call) {
    std::int64_t used = 0;
    for (call.num_payloads = 0; !is_done() && used < widest_row_; ++call.num_payloads) {
      protocol::Columns columns = arrays_.at(next_);
      columns.num_bytes = static_cast<std::int32_t>(
          std::min<std::int64_t>(columns.num_bytes - taken_, widest_row_ - used));
      columns.ring_offset = static_cast<std::int32_t>(used);
      if (columns.from != nullptr) columns.from += taken_;
      if (columns.to != nullptr) columns.to += taken_;
      call.payloads.at(call.num_payloads) = columns;
      used += protocol::round_up(columns.num_bytes, 16);
      taken_ += columns.num_bytes;
      if (taken_ == columns.to_pitch) {
        ++next_;
        taken_ = 0;
      }
    }
    const std::int64_t alignment = used > protocol::kLineBytes ? protocol::kLineBytes : 16;
    call.ring_pitch = static_cast<std::int32_t>(protocol::round_up(used, alignment));
  }

 private:
  protocol::Columns& add(void* to, std::int64_t row_bytes, WordLayout layout) {
    const auto num_bytes = static_cast<std::int32_t>(row_bytes);
    return arrays_.at(count_++) = {nullptr, static_cast<std::byte*>(to), 0, num_bytes, num_bytes, 0,
                                   layout};
  }

  std::array<protocol::Columns, kMaxPayloads> arrays_{};
  std::int64_t widest_row_;
  int count_ = 0;
  int next_ = 0;
  std::int32_t taken_ = 0;
};

}  // namespace fanfold
