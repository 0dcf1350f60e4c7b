// Freeing at a safe time. It can wait for the whole GPU, which would break a capture, and a graph
// lets go of what it holds on a thread of CUDA's, where neither CUDA nor Python may be called.
#pragma once

#include <memory>
#include <utility>

namespace fanfold {

/// Drops `resource` soon, with the GIL and outside any capture of that thread. Any thread may ask.
void release_later(std::shared_ptr<void> resource);
/// Drops what is waiting, unless this thread is capturing. It needs the GIL.
void release_waiting();

/// As `std::make_shared`, for an object that its last owner hands to `release_later`.
template <class T, class... Arguments>
std::shared_ptr<T> make_released_later(Arguments&&... arguments) {
  return {new T(std::forward<Arguments>(arguments)...),
          [](T* object) { release_later(std::shared_ptr<T>(object)); }};
}

/// From now on the interpreter is ending, and takes no more work from other threads.
void begin_exit();
bool is_exiting();

}  // namespace fanfold
