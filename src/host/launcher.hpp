// Turns checked calls into launches, and chooses their path.
#pragma once

#include <memory>
#include <vector>

#include "fanfold/group.hpp"
#include "host/exchange.hpp"
#include "host/registry.hpp"
#include "host/tuning.hpp"

namespace fanfold {

struct Membership {
  Topology topology;
  int sms;
  Load load;
  /// Owns the domain's windows, unless the user does.
  std::shared_ptr<void> windows;
  /// Whether all ranks are in this process.
  bool is_local;
};

using Launches = std::vector<protocol::Launch>;

/// Its methods throw std::invalid_argument for a call that no path can take.
class Launcher {
 public:
  Launcher(const Membership& membership, const GroupOptions& options, protocol::Window* window,
           protocol::Status& status);

  [[nodiscard]] Registry& registry() { return registry_; }
  [[nodiscard]] protocol::PlanShape shape_of(const Routing& routing,
                                             const PlanOptions& options) const;

  void add_rejection(Launches& launches) const;
  /// `next` is the exchange that will follow, which ranks compare now.
  void add_planning(Launches& launches, const Plan& plan, const Exchange& next) const;
  /// If `launches` holds the planning, that becomes a fused launch where it can. The dispatch
  /// still follows it, for a back end that runs only the planning of a fused launch.
  void add_exchange(Launches& launches, const Plan& plan, const Exchange& exchange) const;

 private:
  [[nodiscard]] protocol::Launch& add(Launches& launches, protocol::Operation operation,
                                      const Plan& plan, const Exchange& exchange) const;
  void describe_rows(protocol::Call& call, const Plan& plan, const Exchange& exchange) const;
  static void choose_path(protocol::Call& call, const Exchange& exchange);
  /// The widest row that one launch moves.
  [[nodiscard]] std::int64_t widest_row(int rows_per_token) const;

  Topology topology_;
  protocol::Staging staging_;
  protocol::Call common_{};
  Load load_;
  const Overrides* overrides_;
  Registry registry_;
};

}  // namespace fanfold
