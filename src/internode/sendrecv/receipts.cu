#include "backend/cuda/runtime.hpp"
#include "common/portable.hpp"
#include "internode/sendrecv/receipts.hpp"

namespace fanfold::gpu {
namespace {

using Word = protocol::SystemAtomic<std::uint32_t>;

__global__ void write(Receipts* receipts, Topology topology, protocol::Status* status) {
  const std::uint64_t number = ++receipts->num_batches;
  receipts->numbers[topology.domain()] = Word(status->link_lost).load() == 0 ? number : 0;
}

__global__ void read(const Receipts* receipts, Topology topology, protocol::Status* status) {
  for (int domain = 0; domain < topology.num_domains(); ++domain) {
    if (receipts->numbers[domain] == receipts->num_batches) continue;
    if (Word(status->link_lost).load() != 0) return;
    status->lost_peer = topology.on_rail(domain);
    Word(status->link_lost).store(1);
  }
}

}  // namespace

void write_receipt(Receipts* receipts, const Topology& topology, protocol::Status* status,
                   cudaStream_t stream) {
  write<<<1, 1, 0, stream>>>(receipts, topology, status);
  check(cudaGetLastError(), "launch a kernel");
}

void read_receipts(const Receipts* receipts, const Topology& topology, protocol::Status* status,
                   cudaStream_t stream) {
  read<<<1, 1, 0, stream>>>(receipts, topology, status);
  check(cudaGetLastError(), "launch a kernel");
}

}  // namespace fanfold::gpu
