// How ranks in separate processes find each other.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <type_traits>
#include <vector>

namespace fanfold {

struct Bootstrap {
  int rank = 0;
  int num_ranks = 1;
  /// Fills `all` with every rank's `mine`, in rank order. Used only while setting up.
  std::function<void(std::span<const std::byte> mine, std::span<std::byte> all)> all_gather;

  template <class T>
    requires std::is_trivially_copyable_v<T>
  [[nodiscard]] std::vector<T> gather(const T& mine) const {
    std::vector<T> all(num_ranks);
    all_gather(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(all)));
    return all;
  }

  /// Runs a step that may fail on one rank alone. If it does, the others throw an Error too, so
  /// that none is left waiting.
  void attempt(const std::function<void()>& step) const;
};

}  // namespace fanfold
