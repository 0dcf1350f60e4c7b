// Every rank's arrays for one shape, and a local group that moves them.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "fanfold/fanfold.hpp"
#include "host/c_handles.hpp"

namespace fanfold::benchmarks {

struct Shape {
  int ranks;
  int tokens;
  int hidden;
  int experts;
  int top_k;
  DType dtype;
  /// How often each expert is chosen, in any unit. Empty for evenly.
  std::vector<float> shares;

  bool operator==(const Shape&) const = default;
};

class Workload {
 public:
  struct Arrays {
    std::int64_t num_rows = 0;
    std::vector<std::int64_t> host_ids;
    std::shared_ptr<void> ids, weights, weight_gradients, x, y, rows, row_gradients;
    std::shared_ptr<CUstream_st> stream;
  };

  /// Distinct, random choices.
  explicit Workload(const Shape& shape);

  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] RowFormat format() const;
  [[nodiscard]] const Arrays& arrays(int rank) const { return arrays_[rank]; }
  /// The bytes of one row of `x`, times `factor`.
  [[nodiscard]] std::vector<std::byte> token(int rank, int index, int factor) const;

 private:
  Shape shape_;
  std::vector<Arrays> arrays_;
};

class Session {
 public:
  Session(const Workload& workload, const GroupOptions& options, Layout layout, bool registered);

  /// Throws unless a round trip multiplies sampled tokens by their number of rows.
  void verify();
  /// The slowest rank's time for one call, as the median of the trials.
  double microseconds(const std::string& call, int trials, bool in_graph);

 private:
  [[nodiscard]] PlanOptions options_of(int rank) const;
  [[nodiscard]] int rows_of(int rank, int token) const;
  void make(const std::string& call, int rank);
  void on_all_ranks(const std::function<void(int)>& action);
  void finish();

  const Workload& workload_;
  Layout layout_;
  std::vector<fanfold_group> groups_;
  std::vector<std::shared_ptr<void>> storages_;
  std::vector<std::optional<fanfold_plan>> plans_;
};

}  // namespace fanfold::benchmarks
