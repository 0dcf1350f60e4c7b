// A PyTorch tensor as the binding sees it, and the checks of single arguments.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/text.hpp"
#include "pytorch.hpp"

namespace fanfold {

using Address = std::uintptr_t;
using Shape = std::vector<std::int64_t>;

template <class T = void>
T* pointer(Address address) {
  return std::bit_cast<T*>(address);
}

/// As `require`, with a TypeError.
template <class... Parts>
void require_type(bool holds, const Parts&... message) {
  if (!holds) throw nb::type_error(concat(message...).c_str());
}

std::string name_of_type(nb::handle value);
std::string to_text(const Shape& shape);
nb::tuple to_tuple(const Shape& shape);

std::int64_t to_integer(const char* name, nb::handle value, int bits = 64);
/// The index of `value` among `choices`, in which null stands for None.
int to_choice(const char* name, nb::handle value, std::span<const char* const> choices);

/// Stands in for a tensor while torch.compile traces, so that a call can be checked without one.
struct TensorOutline {
  Shape shape;
  nb::object dtype;
  nb::object device;
};

/// A dense tensor with memory of its own on the group's device, or else an outline of one.
class Tensor {
 public:
  /// Unwraps the subclasses that stand for such a tensor, and refuses all else.
  Tensor(const char* name, nb::handle value, nb::handle device);
  /// For a tensor that PyTorch has just made.
  explicit Tensor(nb::object made);

  [[nodiscard]] const nb::object& object() const { return object_; }
  [[nodiscard]] const ElementType& type() const { return *type_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] Address address() const { return address_; }
  [[nodiscard]] bool is_outline() const { return !object_.is_valid(); }

  /// The sizes after the first `leading`, which make up a row, behind `front`.
  [[nodiscard]] Shape with_leading(Shape front, std::size_t leading) const;
  [[nodiscard]] RowFormat row_format(std::size_t leading) const;
  /// Whether the memory holds other values than the tensor, as that of a negated view does.
  [[nodiscard]] bool has_lazy_values() const;
  [[nodiscard]] bool is_contiguous() const;
  /// The bytes from one row to the next, if each row is contiguous and they are evenly spaced.
  [[nodiscard]] std::optional<std::int64_t> row_pitch(std::size_t leading) const;

  void require_shape(const char* name, const Shape& wanted) const;
  /// `counted` says what the leading sizes count.
  void require_leading(const char* name, const Shape& wanted, const char* counted) const;

 private:
  void read_form();

  nb::object object_;
  const ElementType* type_ = nullptr;
  Shape shape_;
  Address address_ = 0;
};

Address address_of(nb::handle tensor);

}  // namespace fanfold
