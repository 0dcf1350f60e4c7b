// GPUs that do not exist. fake_cluster.cpp stands in for CUDA's runtime and driver, NVML and NCCL,
// as far as making a group needs them. Ranks are threads, and kernels do nothing.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <set>
#include <string>

namespace fanfold::tests {

struct FakeCluster {
  // What a test sets.
  int num_gpus = 8;
  int ptx_version = 90;
  bool has_fabric = false;
  bool nccl_connects = true;
  std::string missing_symbol;
  std::function<bool(int, int)> has_atomics = [](int, int) { return true; };
  std::function<bool(int importer, int owner, bool by_fabric)> imports = [](int, int, bool) {
    return true;
  };

  // What has happened.
  std::mutex mutex;
  std::set<int> contexts;
  std::atomic<int> early_launches = 0;
  std::atomic<int> launches = 0;
  std::atomic<int> blocking_communicators = 0;
  std::atomic<int> communicators = 0;
  std::atomic<int> aborts = 0;
  std::atomic<int> ended = 0;
  std::atomic<int> nccl_batches = 0;
  /// Batches of one number from each domain.
  std::atomic<int> commit_flags = 0;

  /// It is the cluster for as long as it lives.
  FakeCluster();
  FakeCluster(const FakeCluster&) = delete;
  FakeCluster& operator=(const FakeCluster&) = delete;
  ~FakeCluster();
};

}  // namespace fanfold::tests
