// Writing a server's output other than by whole rows: scattered scales, padding and poison.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "protocol/core/worker.hpp"

namespace fanfold::protocol {

inline constexpr int kTileRows = 128;

/// Words in a row of an output that is not in WordLayout::kRows.
FANFOLD_HD int row_words(const Columns& columns) { return columns.num_bytes / 4; }

/// The words of one row of such an output.
struct ScatteredRow {
  std::uint32_t* first;
  std::int64_t stride;

  FANFOLD_WORK std::uint32_t& operator[](int word) const { return first[word * stride]; }
};

FANFOLD_WORK ScatteredRow scattered_row(const Call& call, const Columns& columns, int row) {
  const bool in_columns = columns.layout == WordLayout::kColumns;
  const int together = in_columns ? call.column_rows : kTileRows;
  const int place = in_columns ? row % together : row % 32 * 4 + row % kTileRows / 32;
  const std::int64_t block = std::int64_t{row / together} * row_words(columns) * together;
  return {reinterpret_cast<std::uint32_t*>(columns.to) + block + place, together};
}

/// A row's source, or a negative row for none.
struct Source {
  const std::byte* from;
  int row;
};

/// Copies `count` rows into an output whose words are not side by side.
template <Mover W, class SourceAt>
FANFOLD_WORK void scatter(W& worker, const Call& call, const Columns& columns, int count,
                          SourceAt source_at) {
  // A lane loads this many words of a row before it stores any, which hides their latency.
  constexpr int kRun = 16;
  const int words = row_words(columns);
  const int runs = ceil_div(words, kRun);
  for (int i = worker.lane(); i < count * runs; i += W::kLanes) {
    const Source source = source_at(i % count);
    if (source.row < 0) continue;
    const int first = i / count * kRun;
    const auto* from = reinterpret_cast<const std::uint32_t*>(source.from);
    std::array<std::uint32_t, kRun> loaded{};
    FANFOLD_UNROLL
    for (int j = 0; j < kRun; ++j) loaded[j] = from[least(first + j, words - 1)];
    const ScatteredRow to = scattered_row(call, columns, source.row);
    FANFOLD_UNROLL
    for (int j = 0; j < kRun; ++j) {
      if (first + j < words) to[first + j] = loaded[j];
    }
  }
}

template <Mover W>
FANFOLD_COLD void fill_scattered(int lane, const Call& call, const Columns& columns,
                                 std::int64_t first, std::int64_t count, std::uint8_t byte) {
  FANFOLD_ROLLED
  for (std::int64_t i = lane; i < count * row_words(columns); i += W::kLanes) {
    const ScatteredRow row = scattered_row(call, columns, static_cast<int>(first + i % count));
    row[static_cast<int>(i / count)] = byte * 0x01010101U;
  }
}

/// Sets every byte of `count` output rows from `first` on, in all payloads and values.
template <Mover W>
FANFOLD_WORK void fill_output(W& worker, const Call& call, std::int64_t first, std::int64_t count,
                              std::uint8_t byte) {
  if (count <= 0) return;
  for (int p = 0; p < call.num_payloads; ++p) {
    const Columns& columns = call.payloads[p];
    if (columns.layout != WordLayout::kRows) {
      fill_scattered<W>(worker.lane(), call, columns, first, count, byte);
      continue;
    }
    const std::int64_t together = columns.num_bytes == columns.to_pitch ? count : 1;
    for (std::int64_t row = first; row < first + count; row += together) {
      worker.fill(columns.to + row * columns.to_pitch, together * columns.num_bytes, byte);
    }
  }
  if (call.delivered_values != nullptr) {
    worker.fill(reinterpret_cast<std::byte*>(call.delivered_values + first), count * 4, byte);
  }
}

/// The zeroing of all padding, in items of `rows` rows.
struct PaddingItems {
  int rows;

  [[nodiscard]] FANFOLD_WORK int per_segment(const PlanView& plan) const {
    return small_ceil_div(plan.pad_multiple - 1, rows);
  }
  [[nodiscard]] FANFOLD_WORK int count(const PlanView& plan) const {
    return plan.local_segments * per_segment(plan);
  }
  template <Mover W>
  FANFOLD_WORK void zero(W& worker, const Call& call, int index) const {
    const RowRange padding = call.plan.padding[index / per_segment(call.plan)];
    const std::int64_t first = padding.begin + std::int64_t{index % per_segment(call.plan)} * rows;
    fill_output(worker, call, first, least<std::int64_t>(padding.end - first, rows), 0);
  }
};

/// The zeroing of the rows that a capacity leaves unused, in about `wanted` items.
struct UnusedItems {
  int wanted;

  /// Unused rows follow each strided segment, and else only the last.
  FANFOLD_WORK static int num_runs(const PlanView& plan) {
    return plan.layout == Layout::kStrided ? plan.local_segments : 1;
  }
  [[nodiscard]] FANFOLD_WORK int count(const Call& call) const {
    return call.zeroes_unused ? round_up(wanted, num_runs(call.plan)) : 0;
  }
  template <Mover W>
  FANFOLD_COLD void zero(W worker, const Call& call, int index) const {
    const PlanView& plan = call.plan;
    const int runs = num_runs(plan);
    const int run = index % runs;
    const std::int64_t begin = plan.padding[plan.local_segments - runs + run].end;
    const std::int64_t end = std::int64_t{call.num_rows / runs} * (run + 1);
    const auto each = ceil_div<std::int64_t>(end - begin, ceil_div(wanted, runs));
    const std::int64_t first = begin + index / runs * each;
    fill_output(worker, call, first, least(each, end - first), 0);
  }
};

/// Bytes of all ones are NaN in every float type that has one, so no failure passes for a result.
template <Operation kOperation, Mover W>
FANFOLD_WORK void poison_output(W& worker, const Call& call) {
  constexpr std::uint8_t kNan = 0xFF;
  const std::int64_t rows = kOperation == Operation::kFold ? call.plan.num_tokens : call.num_rows;
  const auto each = ceil_div<std::int64_t>(rows, call.team_size);
  const std::int64_t first = each * worker.index_in_team();
  fill_output(worker, call, first, least(each, rows - first), kNan);
  if (call.returned_values != nullptr && worker.index_in_team() == 0) {
    worker.fill(reinterpret_cast<std::byte*>(call.returned_values),
                std::int64_t{call.plan.num_tokens} * call.plan.num_columns * 4, kNan);
  }
}

}  // namespace fanfold::protocol
