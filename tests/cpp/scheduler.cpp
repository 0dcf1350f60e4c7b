#include "scheduler.hpp"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

#include <algorithm>
#include <utility>

#include "backend/cpu/backend.hpp"
#include "backend/cpu/team.hpp"
#include "backend/cpu/worker.hpp"
#include "fanfold/errors.hpp"

namespace fanfold::tests {
namespace {

using protocol::Flow;
using protocol::Signal;

Scheduler* current_scheduler = nullptr;

// AddressSanitizer must be told which stack is in use, or it misreads a thrown exception.
#ifdef __SANITIZE_ADDRESS__
const void* home_stack = nullptr;
std::size_t home_stack_bytes = 0;
void leave_for(std::span<const char> stack) {
  __sanitizer_start_switch_fiber(nullptr, stack.empty() ? home_stack : stack.data(),
                                 stack.empty() ? home_stack_bytes : stack.size());
}
void arrive(bool from_home) {
  __sanitizer_finish_switch_fiber(nullptr, from_home ? &home_stack : nullptr,
                                  from_home ? &home_stack_bytes : nullptr);
}
#else
void leave_for(std::span<const char> /*stack*/) {}
void arrive(bool /*from_home*/) {}
#endif

class Worker : public cpu::Worker {
 public:
  explicit Worker(const protocol::Call& call) : cpu::Worker(call), call_(&call) {}

  using Stores = std::list<std::pair<std::byte*, std::vector<std::byte>>>;

  static void sync() {
    if (Scheduler::current().one_in(4)) Scheduler::current().yield();
  }
  static void signal(Signal& signal, std::uint64_t stamp) {
    Scheduler::current().yield();
    signal.stamp = stamp;
    Scheduler::current().unblock_all();
    Scheduler::current().yield();
  }
  static void pause(Signal& signal, std::uint64_t stamp, protocol::Status& /*status*/) {
    if (signal.stamp != stamp) Scheduler::current().block();
  }
  static std::uint64_t now_ns() { return Scheduler::current().now_ns(); }

  void finish_moves() const {
    for (; !stores_->empty(); stores_->pop_front()) {
      Scheduler::current().yield();
      std::ranges::copy(stores_->front().second, stores_->front().first);
    }
  }

  template <class TermAt>
  void fan_out(int count, TermAt term_at, int num_bytes, Flow flow) {
    cpu::Worker::fan_out(count, delayed(term_at, num_bytes, false), num_bytes, flow);
  }
  template <class TermAt>
  void fold(int count, TermAt term_at, int num_bytes, Flow flow) {
    cpu::Worker::fold(count, delayed(term_at, num_bytes, true), num_bytes, flow);
  }

 private:
  [[nodiscard]] bool is_remote(const std::byte* address) const {
    for (int peer = 0; peer < call_->num_ranks; ++peer) {
      protocol::Window* window = call_->window->peers.at(peer);
      const bool inside =
          address >= window->at(0) && address < window->at(call_->areas.window_bytes());
      if (inside) return peer != call_->rank;
    }
    return false;
  }

  /// Sends a move's stores to buffers, which land in `finish_moves`.
  template <class TermAt>
  auto delayed(TermAt term_at, int num_bytes, bool folds) {
    return [this, term_at, num_bytes, folds, has_read = false,
            stored = static_cast<std::byte*>(nullptr)](int i) mutable {
      Scheduler::current().yield();
      auto term = term_at(i);
      if (protocol::is_present(term) && term.to != nullptr) {
        if (folds && stored != nullptr) {
          // Only a run's last term is written.
          if (is_remote(stored)) Scheduler::current().count_crossing(-num_bytes);
          stores_->pop_back();
        }
        const bool reads = folds || !std::exchange(has_read, true);
        const int crossings =
            (reads && is_remote(term.from) ? 1 : 0) + (is_remote(term.to) ? 1 : 0);
        Scheduler::current().count_crossing(std::int64_t{crossings} * num_bytes);
        stored = term.to;
        term.to = stores_->emplace_back(term.to, std::vector<std::byte>(num_bytes)).second.data();
      }
      if (term.last) {
        has_read = false;
        stored = nullptr;
      }
      return term;
    };
  }

  const protocol::Call* call_;
  /// Shared, since the protocol may copy a worker.
  std::shared_ptr<Stores> stores_ = std::make_shared<Stores>();
};

class Backend : public cpu::Backend {
 public:
  explicit Backend(int num_workers) : cpu::Backend({}), num_workers_(num_workers) {}

  void run(std::span<protocol::Launch> launches, Stream /*stream*/) override {
    Scheduler& scheduler = Scheduler::current();
    for (protocol::Launch& launch : launches) {
      protocol::Call& call = launch.call;
      call.team_size = 1;
      const bool has_teams =
          call.operation != protocol::Operation::kReject && (call.tries_direct || !call.plans);
      const int teams = has_teams ? call.num_teams = num_workers_ : 1;
      // As when another kernel holds all SMs but one.
      const bool one_at_a_time = scheduler.one_in(3);
      int finished = 0;
      for (int team = 0; team < teams; ++team) {
        scheduler.spawn(call.rank, [&, team] {
          Worker worker(launch.call);
          cpu::run_team(worker, launch, team);
          ++finished;
        });
        while (finished <= team && (one_at_a_time || team == teams - 1)) scheduler.block();
      }
    }
  }

 private:
  int num_workers_;
};

}  // namespace

Scheduler::Scheduler(unsigned seed) : random_(seed) { current_scheduler = this; }
Scheduler::~Scheduler() { current_scheduler = nullptr; }
Scheduler& Scheduler::current() { return *current_scheduler; }

Overrides Scheduler::overrides() {
  Overrides overrides;
  overrides.make_backend = [this](int /*rank*/) {
    return std::make_unique<Backend>(1 + random_() % 3);
  };
  return overrides;
}

void Scheduler::freeze(int rank, int after_turns) {
  frozen_rank_ = rank;
  turns_before_freezing_ = after_turns;
}

void Scheduler::spawn(int rank, std::function<void()> body) {
  constexpr std::size_t kStackBytes = 256 << 10;
  Fibre& fibre = fibres_.emplace_back();
  fibre.rank = rank;
  fibre.body = std::move(body);
  if (spare_stacks_.empty()) spare_stacks_.emplace_back(kStackBytes);
  fibre.stack = std::move(spare_stacks_.back());
  spare_stacks_.pop_back();
  getcontext(&fibre.context);
  fibre.context.uc_stack = {fibre.stack.data(), 0, fibre.stack.size()};
  fibre.context.uc_link = &home_;
  makecontext(&fibre.context, enter, 0);
}

void Scheduler::enter() {
  arrive(true);
  Fibre& fibre = *current().running_;
  fibre.body();
  fibre.done = true;
  current().unblock_all();
  leave_for({});
}

void Scheduler::yield() {
  constexpr unsigned kLongestStall = 2000;
  if (one_in(40)) running_->stalled_until = turn_ + random_() % kLongestStall;
  leave_for({});
  swapcontext(&running_->context, &home_);
  arrive(true);
}

void Scheduler::block() {
  running_->blocked = true;
  yield();
}

void Scheduler::unblock_all() {
  for (Fibre& fibre : fibres_) fibre.blocked = false;
}

Scheduler::Fibre* Scheduler::pick() {
  const bool is_frozen =
      turns_before_freezing_ <= 0 &&
      std::ranges::any_of(fibres_, [&](const Fibre& f) { return f.rank != frozen_rank_; });
  Fibre* chosen = nullptr;
  std::pair<std::uint64_t, std::uint32_t> earliest{UINT64_MAX, 0};
  for (Fibre& fibre : fibres_) {
    if (fibre.blocked || (is_frozen && fibre.rank == frozen_rank_)) continue;
    const std::pair<std::uint64_t, std::uint32_t> order{std::max(fibre.stalled_until, turn_),
                                                        random_()};
    if (order >= earliest) continue;
    earliest = order;
    chosen = &fibre;
  }
  return chosen;
}

std::vector<std::string> Scheduler::run(std::vector<Group>& groups,
                                        const std::function<std::string(Group&)>& play) {
  constexpr std::uint64_t kTickNs = 100'000'000;
  std::vector<std::string> outcomes(groups.size());
  for (Group& group : groups) {
    spawn(group.rank(), [&] {
      try {
        outcomes[group.rank()] = play(group);
      } catch (const Error& error) {
        outcomes[group.rank()] = error.what();
      }
    });
  }
  for (; !fibres_.empty(); ++turn_) {
    running_ = pick();
    if (running_ == nullptr) {
      now_ns_ += kTickNs;
      unblock_all();
      continue;
    }
    if (running_->rank == frozen_rank_) --turns_before_freezing_;
    leave_for(running_->stack);
    swapcontext(&home_, &running_->context);
    arrive(false);
    if (running_->done) spare_stacks_.push_back(std::move(running_->stack));
    fibres_.remove_if([](const Fibre& fibre) { return fibre.done; });
  }
  return outcomes;
}

}  // namespace fanfold::tests
