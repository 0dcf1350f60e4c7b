// What benchmarks measure the hardware's limit with. It needs FANFOLD_WITH_CUDA.
#pragma once

#include <cstdint>

#include "fanfold/group.hpp"

namespace fanfold {

/// A plain copy by one SM of the current GPU. Addresses and size are multiples of 16 bytes.
void copy_on_one_sm(void* to, const void* from, std::int64_t num_bytes, Stream stream);

}  // namespace fanfold
