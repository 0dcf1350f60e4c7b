#include "call.hpp"

#include <nanobind/stl/vector.h>

#include <chrono>
#include <utility>

#include "release.hpp"

namespace fanfold {
namespace {

/// The thread that is ending the interpreter, or 0.
unsigned long exiting_thread = 0;

/// A thread that takes the GIL while the interpreter ends is killed, which aborts the process if it
/// is in native code. So it leaves now, by the one exception that threads do not print.
void end_thread_at_exit() {
  if (exiting_thread == 0 || exiting_thread == PyThread_get_thread_ident()) return;
  PyErr_SetNone(PyExc_SystemExit);
  throw nb::python_error();
}

nb::object copy_of(const Tensor& tensor, nb::handle dtype) {
  return tensor.object().attr("detach")().attr("to")(
      dtype, nb::arg("copy") = true,
      nb::arg("memory_format") = nb::object(torch().module.attr("contiguous_format")));
}

}  // namespace

void Call::admit_only_this_thread() { exiting_thread = PyThread_get_thread_ident(); }

Call::Lock::Lock(Member& member) : member_(member) {
  constexpr std::chrono::milliseconds kSignalInterval{20};
  end_thread_at_exit();
  const unsigned long thread = PyThread_get_thread_ident();
  if (member.caller_ == thread) {
    throw Error(
        "a signal handler or a finalizer may only close a group whose call it has interrupted");
  }
  // The holder's waits have deadlines, so this one ends too.
  for (bool is_locked = member.mutex_.try_lock(); !is_locked;) {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    const nb::gil_scoped_release released;
    is_locked = member.mutex_.try_lock_for(kSignalInterval);
  }
  member.caller_ = thread;
}

Call::Lock::~Lock() {
  member_.caller_ = 0;
  member_.mutex_.unlock();
}

Call::Call(Member& member) : member_(member), lock_(member), resources_(member.resources_) {
  end_thread_at_exit();
  const Group& open = member.group();
  if (!member.gpu_) return;
  stream_ = pointer<CUstream_st>(nb::cast<Address>(member.raw_stream_(*member.gpu_)));
  capture_ = open.capture_id(stream_);
  if (capture_ == 0) return;
  if (capture_ == member.latest_capture_) retained_ = member.retained_.lock();
  if (retained_ != nullptr) return;
  retained_ = make_released_later<Retained>(Retained{resources_, {}});
  open.retain_in_graph(stream_, retained_);
  member.latest_capture_ = capture_;
  member.retained_ = retained_;
}

void Call::finish(Member& member, const std::exception_ptr& failure) {
  end_thread_at_exit();
  if (member.caller_ != PyThread_get_thread_ident() &&
      std::exchange(member.closes_after_call_, false)) {
    try {
      member.close();
    } catch (const Error&) {
      if (failure == nullptr) throw;
    }
  }
  if (failure != nullptr) std::rethrow_exception(failure);
}

void Call::record_stream(const nb::object& tensor) {
  if (!member_.gpu_) return;
  nb::object& stream = member_.streams_[stream_];
  if (!stream.is_valid())
    stream = torch().module.attr("cuda").attr("current_stream")(*member_.gpu_);
  tensor.attr(torch().record_stream)(stream);
}

void Call::hold(const nb::object& tensor) {
  record_stream(tensor);
  hold_own(tensor);
}

void Call::retain(const nb::object& tensor) {
  if (retained_ != nullptr)
    retained_->tensors[nb::int_(std::bit_cast<Address>(tensor.ptr()))] = tensor;
}

Tensor Call::admit_dense(const Tensor& tensor, nb::handle dtype) {
  hold(tensor.object());
  if (tensor.type().object.is(dtype) && tensor.is_contiguous() && !tensor.has_lazy_values())
    return tensor;
  Tensor copy(copy_of(tensor, dtype));
  hold_own(copy.object());
  return copy;
}

Payload Call::admit_rows(const Tensor& tensor, std::size_t leading, int alignment) {
  hold(tensor.object());
  const RowFormat format = tensor.row_format(leading);
  const std::optional<std::int64_t> pitch = tensor.row_pitch(leading);
  if (pitch && (tensor.address() | *pitch) % alignment == 0 && !tensor.has_lazy_values()) {
    return {.format = format, .from = pointer(tensor.address()), .from_pitch = pitch};
  }
  const nb::object copy = copy_of(tensor, tensor.type().object);
  hold_own(copy);
  return {.format = format, .from = pointer(address_of(copy))};
}

nb::object Call::allocate(nb::handle dtype, const Shape& shape) {
  nb::object made;
  if (member_.gpu_ && nb::cast<int>(member_.current_gpu_()) == member_.gpu_) {
    Shape strides(shape.size(), 1);
    for (std::size_t i = shape.size(); i-- > 1;)
      strides[i - 1] = strides[i] * std::max<std::int64_t>(shape[i], 1);
    made = member_.empty_strided_(to_tuple(shape), to_tuple(strides), dtype);
  } else {
    made = torch().empty(to_tuple(shape), nb::arg("dtype") = dtype,
                         nb::arg("device") = member_.device());
  }
  hold_own(made);
  return made;
}

void Call::receive() {
  // With nothing deferred this cannot block.
  member_.deferred_.empty() ? group().receive(stream_) : run(&Group::receive);
}

void Call::run(void (Group::*method)(Stream)) {
  // The receive may be on another stream than the send.
  for (const nb::object& tensor : member_.deferred_) record_stream(tensor);
  without_gil([&] { (group().*method)(stream_); });
  member_.deferred_.clear();
}

void Call::reject() {
  ++member_.num_refused_;
  // Rejecting can leave the deferred call pending, so its tensors stay held.
  for (const nb::object& tensor : member_.deferred_) record_stream(tensor);
  without_gil([&] { group().reject(stream_); });
}

void Call::warn_of_timeouts() const {
  if (!member_.masks_) return;
  const std::vector<int> ranks = group().take_timeouts();
  if (ranks.empty()) return;
  const std::string message = concat("rank ", member_.rank(), " goes on without ranks ",
                                     to_text({ranks.begin(), ranks.end()}), ", which timed out");
  if (PyErr_WarnEx(PyExc_RuntimeWarning, message.c_str(), 1) != 0) throw nb::python_error();
}

}  // namespace fanfold
