#include "release.hpp"

#include <mutex>
#include <vector>

#include "pytorch.hpp"

namespace fanfold {
namespace {

struct Waiting {
  std::mutex mutex;
  std::vector<std::shared_ptr<void>> resources;
  bool is_exiting = false;
};

/// Never destroyed, since a graph may outlive all static objects.
Waiting& waiting() {
  static auto& instance = *new Waiting;
  return instance;
}

bool is_capturing() noexcept {
  const nb::error_scope pending;
  try {
    const nb::object cuda = torch().module.attr("cuda");
    return nb::cast<bool>(cuda.attr("is_initialized")()) &&
           nb::cast<bool>(cuda.attr("is_current_stream_capturing")());
  } catch (const std::exception&) {
    // CUDA has failed, or this is a forked child, so there is no capture to break.
    return false;
  }
}

}  // namespace

void release_later(std::shared_ptr<void> resource) {
  const std::scoped_lock lock(waiting().mutex);
  waiting().resources.push_back(std::move(resource));
  if (waiting().is_exiting) return;
  // If Python's queue is full, the next group to be made or closed releases it.
  Py_AddPendingCall(
      [](void*) {
        release_waiting();
        return 0;
      },
      nullptr);
}

void release_waiting() {
  if (is_exiting() || is_capturing()) return;
  // Dropping one resource can add others.
  while (true) {
    std::vector<std::shared_ptr<void>> dropped;
    const std::scoped_lock lock(waiting().mutex);
    if (waiting().resources.empty()) return;
    dropped.swap(waiting().resources);
  }
}

void begin_exit() {
  const std::scoped_lock lock(waiting().mutex);
  waiting().is_exiting = true;
}

bool is_exiting() { return waiting().is_exiting; }

}  // namespace fanfold
