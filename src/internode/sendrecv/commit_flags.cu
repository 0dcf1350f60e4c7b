#include "backend/cuda/runtime.hpp"
#include "common/portable.hpp"
#include "internode/sendrecv/commit_flags.hpp"

namespace fanfold::gpu {
namespace {

using Word = protocol::SystemAtomic<std::uint32_t>;

__global__ void write(CommitFlags* commit_flags, Topology topology, protocol::Status* status) {
  const std::uint64_t number = ++commit_flags->num_batches;
  commit_flags->numbers[topology.domain()] = Word(status->link_lost).load() == 0 ? number : 0;
}

__global__ void read(const CommitFlags* commit_flags, Topology topology, protocol::Status* status) {
  for (int domain = 0; domain < topology.num_domains(); ++domain) {
    if (commit_flags->numbers[domain] == commit_flags->num_batches) continue;
    if (Word(status->link_lost).load() != 0) return;
    status->lost_peer = topology.on_rail(domain);
    Word(status->link_lost).store(1);
  }
}

}  // namespace

void write_commit_flag(CommitFlags* commit_flags, const Topology& topology,
                       protocol::Status* status, cudaStream_t stream) {
  write<<<1, 1, 0, stream>>>(commit_flags, topology, status);
  check(cudaGetLastError(), "launch a kernel");
}

void read_commit_flags(const CommitFlags* commit_flags, const Topology& topology,
                       protocol::Status* status, cudaStream_t stream) {
  read<<<1, 1, 0, stream>>>(commit_flags, topology, status);
  check(cudaGetLastError(), "launch a kernel");
}

}  // namespace fanfold::gpu
