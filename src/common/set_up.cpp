#include "common/set_up.hpp"

#include <algorithm>
#include <array>
#include <exception>

#include "common/text.hpp"
#include "fanfold/errors.hpp"

namespace fanfold {

std::string first_complaint(const Bootstrap& bootstrap, const std::string& mine) {
  const std::vector<char> complains = bootstrap.gather(static_cast<char>(!mine.empty()));
  const auto first = std::ranges::find(complains, 1);
  if (first == complains.end()) return "";
  std::array<char, 512> text{};
  mine.copy(text.data(), text.size() - 1);
  return bootstrap.gather(text)[first - complains.begin()].data();
}

void Bootstrap::attempt(const std::function<void()>& step) const {
  try {
    step();
  } catch (const std::exception& error) {
    first_complaint(*this, concat("rank ", rank, " failed to set up: ", error.what()));
    throw;
  }
  if (const std::string failure = first_complaint(*this, ""); !failure.empty())
    throw Error(failure);
}

std::string failure_of(const Bootstrap& bootstrap,
                       const std::function<void(const Bootstrap&)>& steps) {
  bool is_gathering = false;
  const auto all_gather = [&](std::span<const std::byte> mine, std::span<std::byte> all) {
    is_gathering = true;
    bootstrap.all_gather(mine, all);
    is_gathering = false;
  };
  try {
    steps({bootstrap.rank, bootstrap.num_ranks, all_gather});
  } catch (const Error& error) {
    if (is_gathering) throw;
    return error.what();
  }
  return "";
}

}  // namespace fanfold
