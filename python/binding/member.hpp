// What the parts of the module share.
#pragma once

#include <nanobind/nanobind.h>

#include <bit>
#include <cstdint>
#include <memory>

#include "fanfold/fanfold.hpp"

namespace fanfold {

namespace nb = nanobind;

using Address = std::uintptr_t;

template <class T = void>
T* pointer(Address address) {
  return std::bit_cast<T*>(address);
}

/// A Group with the tensors that its kernels use. Anything that can block lets other threads run.
class Member {
 public:
  Member(Group group, nb::object owned)
      : owned_(std::move(owned)), group_(std::make_unique<Group>(std::move(group))) {}
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;
  ~Member() {
    const nb::gil_scoped_release released;
    group_.reset();
  }

  [[nodiscard]] Group& group() const { return *group_; }

  template <class Action>
  void call(Action action) const {
    try {
      const nb::gil_scoped_release released;
      action(*group_);
    } catch (const Error&) {
      if (PyErr_Occurred() == nullptr) throw;
    }
    if (PyErr_Occurred() != nullptr) throw nb::python_error();
  }

 private:
  nb::object owned_;
  std::unique_ptr<Group> group_;
};

void bind_set_up(nb::module_& module);

}  // namespace fanfold
