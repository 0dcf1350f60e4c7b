// One rank's group as Python holds it: its lock, its streams and how it ends.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "fanfold/fanfold.hpp"
#include "tensor.hpp"

namespace fanfold {

/// A group with the Python objects that its kernels use. Graphs that captured it share it.
struct Resources {
  Resources(Group made, nb::object used);
  Resources(const Resources&) = delete;
  Resources& operator=(const Resources&) = delete;
  ~Resources();

  /// Waits for queued calls, and prints an error that nothing has raised.
  void report_uncollected() const;

  nb::object owned;
  std::unique_ptr<Group> group;
};

/// What one graph keeps alive.
struct Retained {
  std::shared_ptr<Resources> resources;
  nb::dict tensors;
};

/// Runs `action` while other threads run Python, and raises what a signal handler raised meanwhile.
template <class Action>
void without_gil(Action action) {
  try {
    const nb::gil_scoped_release released;
    action();
  } catch (const Error&) {
    if (PyErr_Occurred() == nullptr) throw;
  }
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
}

class Member {
 public:
  Member(Group group, nb::object device, nb::object owned, bool masks);
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;
  ~Member();

  /// Differs between any two members of a process.
  [[nodiscard]] std::int64_t number() const { return number_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int num_ranks() const { return num_ranks_; }
  [[nodiscard]] const nb::object& device() const { return device_; }
  [[nodiscard]] bool is_open() const { return resources_ != nullptr; }
  [[nodiscard]] bool is_in_run() const { return in_run_ != nullptr; }
  [[nodiscard]] std::int64_t num_refused() const { return num_refused_; }
  /// Throws if the group is closed.
  [[nodiscard]] Group& group() const;

  void receive();
  void reject();
  void check();
  void close();
  void cancel() const;
  void enter_threads();
  /// It works even if the rank's thread has closed the group.
  void leave_thread();

  /// For the interpreter's exit. Ends the calls of other threads, which may not outlive it, and
  /// reports uncollected errors. Returns the identifiers of those threads.
  static std::vector<unsigned long> end_all();

 private:
  friend class Call;

  std::shared_ptr<Resources> resources_;
  /// Set from `enter_threads` to `leave_thread`.
  std::shared_ptr<Resources> in_run_;
  nb::object device_;
  std::optional<int> gpu_;
  std::int64_t number_;
  int rank_;
  int num_ranks_;
  bool masks_;
  // What compiled PyTorch code calls, which takes a fraction of the public functions' time.
  nb::object raw_stream_;
  nb::object current_gpu_;
  nb::object empty_strided_;
  std::unordered_map<Stream, nb::object> streams_;

  std::timed_mutex mutex_;
  /// The thread that holds the mutex, or 0.
  std::atomic<unsigned long> caller_ = 0;
  /// Set when a signal handler closes the group in the middle of its thread's call.
  bool closes_after_call_ = false;
  std::int64_t num_refused_ = 0;
  /// The tensors of the deferred call.
  std::vector<nb::object> deferred_;
  std::uint64_t latest_capture_ = 0;
  std::weak_ptr<Retained> retained_;
};

void bind_set_up(nb::module_& module);

}  // namespace fanfold
