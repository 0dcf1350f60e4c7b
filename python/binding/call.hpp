// The one way in for tensors. Under the group's lock, a call is counted whatever fails later,
// receives what is pending, orders its stream, and only then reads, copies or allocates anything.
#pragma once

#include <cstdint>
#include <exception>
#include <optional>
#include <vector>

#include "member.hpp"

namespace fanfold {

class Call {
 public:
  /// Runs `body` with the group's lock.
  template <class Body>
  static void serve(Member& member, Body body) {
    std::exception_ptr failure;
    try {
      Call call(member);
      body(call);
      call.warn_of_timeouts();
    } catch (...) {
      failure = std::current_exception();
    }
    finish(member, failure);
  }

  /// As `serve`, for a collective call. It counts as refused if `body` throws before `launch`.
  template <class Body>
  static void make(Member& member, Body body) {
    serve(member, [&](Call& call) {
      try {
        call.receive();
        require_no_tracer();
        body(call);
      } catch (...) {
        if (!call.is_counted_) call.reject();
        throw;
      }
    });
  }

  /// From now on, a call of any other thread ends that thread.
  static void admit_only_this_thread();

  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  [[nodiscard]] Group& group() const { return *resources_->group; }
  [[nodiscard]] Stream stream() const { return stream_; }
  /// Zero unless a graph is capturing the call.
  [[nodiscard]] std::uint64_t capture() const { return capture_; }

  /// Keeps a tensor's memory from reuse until the call has finished with it.
  void hold(const nb::object& tensor);
  /// The same for memory of this call's stream, which only a deferred call has to hold.
  void hold_own(const nb::object& tensor) { held_.push_back(tensor); }
  /// Keeps a tensor alive for as long as the graph that is capturing the call, if there is one.
  void retain(const nb::object& tensor);

  /// Holds `tensor`, and gives it or a copy of it that is contiguous and of type `dtype`.
  Tensor admit_dense(const Tensor& tensor, nb::handle dtype);
  /// Holds `tensor`, and describes its rows or those of a copy. `leading` dimensions count rows.
  Payload admit_rows(const Tensor& tensor, std::size_t leading, int alignment = 1);

  nb::object allocate(nb::handle dtype, const Shape& shape);

  /// Has `action` hand the core the call, or with `is_last` false its planning.
  template <class Action>
  void launch(bool defers, Action action, bool is_last = true) {
    is_counted_ = true;
    try {
      without_gil(action);
    } catch (...) {
      ++member_.num_refused_;
      throw;
    }
    is_counted_ = is_last;
    if (defers) member_.deferred_ = held_;
  }

  /// Calls a method of the group that first receives what is pending.
  void run(void (Group::*method)(Stream));
  void receive();
  void reject();

 private:
  class Lock {
   public:
    explicit Lock(Member& member);
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock();

   private:
    Member& member_;
  };

  explicit Call(Member& member);
  ~Call() = default;

  /// Does what had to wait for the lock to be free, and throws `failure` if there is one.
  static void finish(Member& member, const std::exception_ptr& failure);
  void record_stream(const nb::object& tensor);
  void warn_of_timeouts() const;

  Member& member_;
  Lock lock_;
  std::shared_ptr<Resources> resources_;
  Stream stream_ = nullptr;
  std::uint64_t capture_ = 0;
  std::shared_ptr<Retained> retained_;
  std::vector<nb::object> held_;
  bool is_counted_ = false;
};

}  // namespace fanfold
