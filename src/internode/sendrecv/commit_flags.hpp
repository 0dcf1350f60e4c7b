// A NCCL kernel that is aborted may signal bytes that it has not written, and its peer would take
// them for the message. So a sender follows a call's last batch with a commit flag: a count, which
// it writes only if its link has outlasted the call.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "common/topology.hpp"
#include "protocol/core/status.hpp"

namespace fanfold::gpu {

/// In device memory, so that graph replays advance it.
struct CommitFlags {
  std::uint64_t num_batches;
  /// By domain. The rank's own is the one that it sends.
  std::array<std::uint64_t, kMaxGroupRanks> numbers;
};

void write_commit_flag(CommitFlags* commit_flags, const Topology& topology,
                       protocol::Status* status, cudaStream_t stream);
/// Loses the link unless the whole rail has sent one.
void read_commit_flags(const CommitFlags* commit_flags, const Topology& topology,
                       protocol::Status* status, cudaStream_t stream);

}  // namespace fanfold::gpu
