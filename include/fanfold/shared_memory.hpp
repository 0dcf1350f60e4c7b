// Host memory that the processes of one machine share.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "fanfold/bootstrap.hpp"

namespace fanfold {

/// Gives each rank `num_bytes` of zeroed memory and returns this process's view of every rank's.
///
/// Collective; sizes may differ. The memory has no name, so it ends with its last view, however the
/// processes end, and no other user can open it.
std::vector<std::shared_ptr<void>> share_host_memory(const Bootstrap& bootstrap,
                                                     std::int64_t num_bytes);

}  // namespace fanfold
