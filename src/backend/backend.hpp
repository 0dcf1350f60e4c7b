// What the runtime asks of a back end on the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "fanfold/group.hpp"
#include "internode/stages/task.hpp"

namespace fanfold::protocol {

struct Hardware {
  /// SMs, or CPU threads.
  int num_sms;
  /// Major and minor version, as in 90. Zero on the CPU.
  int compute_capability;
};

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] virtual Hardware hardware() const = 0;
  [[nodiscard]] virtual Status& status() = 0;
  /// Memory for a window, aligned to kLineBytes.
  [[nodiscard]] virtual std::shared_ptr<void> allocate(std::int64_t num_bytes) = 0;
  /// Copies host bytes into such memory, and returns when they are there.
  virtual void write(void* to, std::span<const std::byte> bytes) = 0;
  /// Copies such memory to the host, as the work on `stream` leaves it.
  virtual void read(std::span<std::byte> bytes, const void* from, Stream stream) = 0;

  /// Runs the launches after the rank's earlier ones. It may lower their teams' sizes.
  virtual void run(std::span<Launch> launches, Stream stream) = 0;
  /// Runs a launch that both plans and dispatches. False if it has only planned.
  [[nodiscard]] virtual bool run_fused(Launch& launch, Stream stream) {
    run({&launch, 1}, stream);
    return true;
  }
  virtual void run_task(Task& task, Stream stream) = 0;

  // A back end that finishes each launch in `run` has nothing to do in the rest.

  [[nodiscard]] virtual std::uint64_t capture_id(Stream /*stream*/) { return 0; }
  [[nodiscard]] bool is_capturing(Stream stream) { return capture_id(stream) != 0; }
  virtual void retain_in_graph(Stream /*stream*/, const std::shared_ptr<void>& /*resource*/) {}
  /// Orders `stream` after the rank's launches.
  virtual void join(Stream /*stream*/) {}
  /// Returns when the rank's launches, and all work on `stream`, have finished.
  virtual void wait(Stream /*stream*/) {}
  /// Returns when the rank's launches have finished, as far as the host has seen them.
  virtual void drain() noexcept {}
  virtual void enter_threads() {}
  virtual void leave_thread() {}
};

}  // namespace fanfold::protocol
