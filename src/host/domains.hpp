// Where the ranks are, as far as making a group needs to know. `find_domains` is in
// shared_memory.hpp.
#pragma once

#include <optional>
#include <string>

#include "fanfold/bootstrap.hpp"

namespace fanfold {

/// Collective. A warning if ranks share a GPU while they can see others that no rank uses.
std::string check_gpu_use(const Bootstrap& bootstrap, std::optional<int> gpu);

}  // namespace fanfold
