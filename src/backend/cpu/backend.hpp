// The CPU back end: workers are threads, and a launch has finished when it returns.
#pragma once

#include <memory>

#include "backend/backend.hpp"

namespace fanfold::cpu {

/// Aligned to kLineBytes.
std::shared_ptr<void> allocate_lines(std::int64_t num_bytes);

class Backend : public protocol::Backend {
 public:
  explicit Backend(const GroupOptions& options) : interrupted_(options.interrupted) {}

  [[nodiscard]] protocol::Hardware hardware() const override;
  [[nodiscard]] protocol::Status& status() override { return status_; }
  [[nodiscard]] std::shared_ptr<void> allocate(std::int64_t num_bytes) override {
    return allocate_lines(num_bytes);
  }
  void write(void* to, std::span<const std::byte> bytes) override;
  void read(std::span<std::byte> bytes, const void* from, Stream stream) override;
  void run(std::span<protocol::Launch> launches, Stream stream) override;
  void run_task(protocol::Task& task, Stream stream) override;

 private:
  void run_one(protocol::Launch& launch);

  bool (*interrupted_)();
  protocol::Status status_{};
};

}  // namespace fanfold::cpu
