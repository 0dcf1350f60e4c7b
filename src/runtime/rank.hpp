// One rank's end of a group: it turns checked calls into launches.
#pragma once

#include <memory>
#include <mutex>
#include <span>

#include "fanfold/group.hpp"
#include "protocol/backend.hpp"
#include "runtime/registry.hpp"
#include "runtime/tuning.hpp"

namespace fanfold {

struct Membership {
  int rank;
  int num_ranks;
  int sms;
  /// The most that any rank has.
  int max_sms;
  /// The windows, if this process made them all.
  std::shared_ptr<void> local_windows;
};

class Rank {
 public:
  /// Sets up the rank's own window. No rank may make a call before all have done so.
  Rank(std::unique_ptr<protocol::Backend> backend, Membership membership,
       std::span<void* const> windows, const GroupOptions& options);

  [[nodiscard]] const Membership& membership() const { return membership_; }
  [[nodiscard]] protocol::Backend& backend() const { return *backend_; }
  [[nodiscard]] Registry& registry() { return registry_; }

  Plan plan(const Routing& routing, const PlanOptions& options, void* storage, Stream stream,
            std::span<const RowFormat> formats);

  /// A call that moves rows.
  struct Exchange {
    protocol::Operation operation;
    std::span<const Payload> payloads;
    const float* weights = nullptr;
    Values values = {};
    const void* forward_rows = nullptr;
  };
  void exchange(const Plan& plan, const Exchange& exchange, Stream stream);

  void reject(Stream stream);
  void check(Stream stream);
  void close(Stream stream);

  static protocol::PlanView view_of(const Plan& plan);

 private:
  /// Throws if the group has ended, and counts the call as rejected if `checks` throws.
  template <class Checks>
  void admit(Stream stream, Checks checks);
  void check_exchange(const Plan& plan, const Exchange& exchange) const;
  [[nodiscard]] protocol::Launch new_launch(protocol::Operation operation) const;
  [[nodiscard]] protocol::Launch describe(const Plan& plan, const Exchange& exchange) const;
  void run(protocol::Launch& launch, Stream stream);
  void run_rejection(Stream stream);
  void wait(Stream stream);
  void throw_if_failed();
  void throw_fault_if_any();

  // Declared before the back end, which waits for its launches as it goes.
  Membership membership_;
  std::unique_ptr<protocol::Backend> backend_;
  protocol::Window* window_;
  GroupOptions options_;
  Registry registry_;
  std::uint64_t id_;
  /// Calls from several threads take turns.
  std::mutex mutex_;
  std::uint64_t launches_ = 0;
  bool has_thrown_ = false;
  bool is_closed_ = false;
};

}  // namespace fanfold
