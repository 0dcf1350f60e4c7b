// One rank's end of a group: admits calls, runs their launches in order and throws their faults.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "host/launcher.hpp"
#include "internode/sendrecv/network.hpp"
#include "memory/forks.hpp"

namespace fanfold {

class Rank {
 public:
  /// Sets up the rank's own window. No rank may make a call before all have done so.
  /// `windows` are those of its domain, and `links` lead to the others.
  Rank(std::unique_ptr<protocol::Backend> backend, Membership membership,
       std::span<void* const> windows, const GroupOptions& options,
       std::optional<net::Links> links);

  [[nodiscard]] const Membership& membership() const { return membership_; }
  [[nodiscard]] protocol::Backend& backend() const { return *backend_; }
  [[nodiscard]] Registry& registry() { return launcher_.registry(); }
  [[nodiscard]] int most_segments() const { return most_segments_; }
  [[nodiscard]] std::int64_t network_bytes() const { return network_ ? network_->bytes_sent() : 0; }

  /// The plan of these arguments, whether or not it has been made.
  [[nodiscard]] Plan describe(const Routing& routing, const PlanOptions& options,
                              void* storage) const;
  /// Plans, and then makes the exchange if `exchanges`; otherwise ranks only compare it.
  Plan plan(const Routing& routing, const PlanOptions& options, void* storage,
            const Exchange& exchange, bool exchanges, Stream stream);
  void exchange(const Plan& plan, const Exchange& exchange, Stream stream);

  void receive(Stream stream);
  void reject(Stream stream);
  void check(Stream stream);
  void close(Stream stream);
  void drain();
  [[nodiscard]] bool can_restart() const;
  void restart();

 private:
  /// Has `prepare` fill `launches_`, and runs them. If it throws, the call counts as refused.
  template <class Prepare>
  void make_call(bool defers, Stream stream, Prepare prepare);
  [[nodiscard]] protocol::Window* window() const;
  void clear_window(std::uint64_t calls_made);
  /// Makes every launch from now on leave NaN, which covers the replays of graphs.
  void disable_launches();
  void run(Stream stream);
  /// True if the host has waited for the outcome.
  bool launch(std::span<protocol::Launch> launches, Stream stream);
  void run_deferred(Stream stream);
  void run_rejection(Stream stream);
  void wait(Stream stream);
  void throw_if_forked() const;
  void throw_if_failed();
  void throw_fault_if_any();

  // Declared before the back end, which waits for its launches as it goes.
  Membership membership_;
  std::unique_ptr<protocol::Backend> backend_;
  std::optional<net::Network> network_;
  std::vector<void*> windows_;
  Launcher launcher_;
  double timeout_seconds_;
  std::uint64_t id_;
  /// Calls from several threads take turns.
  cpu::Process process_;
  std::mutex mutex_;
  /// Between calls, what is left of a deferred one.
  Launches launches_;
  std::uint64_t deferred_in_capture_ = 0;
  std::shared_ptr<const net::SendCounts> send_counts_;
  std::uint64_t num_launches_ = 0;
  std::uint64_t num_restarts_ = 0;
  int most_segments_ = 0;
  bool has_split_capture_ = false;
  bool has_thrown_ = false;
  bool is_closed_ = false;
};

}  // namespace fanfold
