#include "fanfold/bootstrap.hpp"

#include <array>
#include <exception>
#include <string>
#include <string_view>

#include "fanfold/errors.hpp"

namespace fanfold {

void Bootstrap::attempt(const std::function<void()>& step) const {
  using Text = std::array<char, 256>;
  Text mine{};
  try {
    step();
  } catch (const std::exception& error) {
    std::string_view(error.what()).copy(mine.data(), mine.size() - 1);
    std::ignore = gather(mine);
    throw;
  }
  for (int peer = 0; const Text& theirs : gather(mine)) {
    if (theirs[0] != 0) {
      throw Error("rank " + std::to_string(peer) + " failed to set up: " + theirs.data());
    }
    ++peer;
  }
}

}  // namespace fanfold
