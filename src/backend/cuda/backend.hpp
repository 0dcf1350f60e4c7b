// The GPU back end: workers are warps, and a launch is one kernel on the caller's stream.
#pragma once

#include <memory>
#include <vector>

#include "backend/backend.hpp"

namespace fanfold::gpu {

/// One back end for each of the ranks that this process runs on the GPU `options.gpu`.
std::vector<std::unique_ptr<protocol::Backend>> make_backends(int count,
                                                              const GroupOptions& options);

}  // namespace fanfold::gpu
