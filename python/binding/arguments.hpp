// What dispatch and combine do alike with their arguments.
#pragma once

#include <optional>

#include "call.hpp"
#include "moves.hpp"

namespace fanfold {

/// An empty tensor has no address, and yet passing one differs from passing none.
template <class T>
T* present(Address address) {
  constexpr Address kSomewhere = 16;
  return pointer<T>(address != 0 ? address : kSomewhere);
}

inline bool is_true(nb::handle value) {
  const int truth = PyObject_IsTrue(value.ptr());
  if (truth < 0) throw nb::python_error();
  return truth != 0;
}

/// Weights or values, or nothing for None.
inline std::optional<Tensor> check_numbers(const char* name, nb::handle value, const Member& member,
                                           const Shape& shape) {
  if (value.is_none()) return std::nullopt;
  Tensor numbers(name, value, member.device());
  numbers.require_shape(name, shape);
  if (numbers.type().is_complex)
    require_type(false, name, " must be real, not ", nb::str(numbers.type().object).c_str());
  return numbers;
}

inline const float* admit_numbers(Call& call, const std::optional<Tensor>& numbers) {
  return numbers ? present<float>(call.admit_dense(*numbers, torch().float32).address()) : nullptr;
}

/// Sets `number` to the tensor that will hold this call's number, if `mode` needs one.
inline Lineage admit_lineage(Call& call, const Mode& mode, nb::object& number) {
  Lineage lineage{.array = mode.array};
  if (!mode.forward.is_none()) {
    call.hold(nb::borrow(mode.forward));
    lineage.forward = pointer<std::uint64_t>(address_of(mode.forward));
  }
  if (mode.is_tracked) {
    number = call.allocate(torch().uint8, {sizeof(std::uint64_t)});
    lineage.number = pointer<std::uint64_t>(address_of(number));
  }
  return lineage;
}

}  // namespace fanfold
