// Names a call in a profile. Without a profiler it costs a branch.
#pragma once

#if FANFOLD_WITH_CUDA
#include <nvtx3/nvToolsExt.h>
#endif

namespace fanfold {

class Range {
 public:
#if FANFOLD_WITH_CUDA
  explicit Range(const char* name) { nvtxRangePushA(name); }
  ~Range() { nvtxRangePop(); }
#else
  explicit Range(const char* /*name*/) {}
#endif
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;
};

}  // namespace fanfold
