#include "tensor.hpp"

#include <algorithm>
#include <functional>
#include <numeric>

namespace fanfold {
namespace {

Shape to_shape(nb::handle sizes) {
  const auto tuple = nb::borrow<nb::tuple>(sizes);
  Shape shape(tuple.size());
  for (std::size_t i = 0; i < shape.size(); ++i) shape[i] = nb::cast<std::int64_t>(tuple[i]);
  return shape;
}

std::int64_t product(std::span<const std::int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies<>());
}

/// The plain tensor that `value` stands for.
nb::object unwrap(const char* name, nb::handle value) {
  const PyTorch& pytorch = torch();
  const nb::handle type = value.type();
  if (type.is(pytorch.tensor_class) || type.is(pytorch.parameter_class)) return nb::borrow(value);
  require_type(nb::isinstance(value, pytorch.tensor_class), name, " must be a tensor, not ",
               name_of_type(value));
  const nb::object awaitable = nb::module_::import_("torch.distributed._functional_collectives")
                                   .attr("AsyncCollectiveTensor");
  if (nb::isinstance(value, awaitable)) return unwrap(name, value.attr("wait")());
  // A subclass that takes over dispatching gives its memory, if it has any, a meaning of its own.
  const auto dispatcher = [](nb::handle of) -> nb::object { return of.attr("__torch_dispatch__"); };
  require_type(dispatcher(type).is(dispatcher(pytorch.tensor_class)), name, " is a ",
               name_of_type(value), "; pass the plain tensor that holds its values");
  return pytorch.tensor_class.attr("as_subclass")(value, pytorch.tensor_class);
}

void require_no_tangent(const char* name, nb::handle tensor) {
  const nb::object& forward_ad = torch().forward_ad;
  if (nb::cast<int>(forward_ad.attr(torch().current_level)) < 0) return;
  require_type(forward_ad.attr("unpack_dual")(tensor).attr("tangent").is_none(), name,
               " has a tangent, but fanfold has no forward-mode differentiation");
}

void require_device(const char* name, nb::handle found, nb::handle wanted) {
  if (found.equal(wanted)) return;
  const bool lacks_cuda =
      found.attr("type").equal(nb::str("cuda")) &&
      !nb::cast<bool>(nb::module_::import_("fanfold._devices").attr("BUILT_WITH_CUDA"));
  throw std::invalid_argument(concat(
      name, " is on ", nb::str(found).c_str(), ", but the group is on ", nb::str(wanted).c_str(),
      lacks_cuda ? ": this build of fanfold has no CUDA support" : ""));
}

}  // namespace

std::string name_of_type(nb::handle value) {
  return nb::str(nb::object(value.type().attr("__name__"))).c_str();
}

std::string to_text(const Shape& shape) { return nb::repr(nb::list(to_tuple(shape))).c_str(); }

nb::tuple to_tuple(const Shape& shape) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(std::ssize(shape)));
  for (Py_ssize_t i = 0; i < std::ssize(shape); ++i) {
    PyTuple_SetItem(tuple.ptr(), i, PyLong_FromLongLong(shape[i]));
  }
  return tuple;
}

std::int64_t to_integer(const char* name, nb::handle value, int bits) {
  const nb::object index = nb::steal(PyNumber_Index(value.ptr()));
  if (!index.is_valid()) {
    PyErr_Clear();
    require_type(false, name, " must be an integer, not ", name_of_type(value));
  }
  int overflows = 0;
  const std::int64_t number = PyLong_AsLongLongAndOverflow(index.ptr(), &overflows);
  const std::int64_t largest = INT64_MAX >> (64 - bits);
  if (overflows == 0 && number >= -largest && number <= largest) return number;
  throw std::invalid_argument(
      concat(name, " is ", nb::str(index).c_str(), ", which does not fit ", bits, " bits"));
}

int to_choice(const char* name, nb::handle value, std::span<const char* const> choices) {
  const auto found = std::ranges::find_if(choices, [&](const char* choice) {
    if (choice == nullptr) return value.is_none();
    return nb::isinstance<nb::str>(value) &&
           PyUnicode_CompareWithASCIIString(value.ptr(), choice) == 0;
  });
  if (found != choices.end()) return static_cast<int>(found - choices.begin());
  std::string listed;
  for (const char* choice : choices) {
    listed +=
        concat(listed.empty() ? "" : ", ", choice == nullptr ? "None" : concat("'", choice, "'"));
  }
  throw std::invalid_argument(
      concat(name, " is ", nb::repr(value).c_str(), "; it must be one of ", listed));
}

Address address_of(nb::handle tensor) { return nb::cast<Address>(tensor.attr(torch().data_ptr)()); }

Tensor::Tensor(const char* name, nb::handle value, nb::handle device) {
  const PyTorch& pytorch = torch();
  if (!value.type().is(pytorch.tensor_class) && nb::isinstance<TensorOutline>(value)) {
    const auto& outline = nb::cast<const TensorOutline&>(value);
    require_device(name, outline.device, device);
    type_ = &element_type(outline.dtype);
    shape_ = outline.shape;
    return;
  }
  object_ = unwrap(name, value);
  require_device(name, object_.attr(pytorch.device), device);
  try {
    read_form();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    require_type(false, name,
                 " must be a dense tensor with memory of its own, which those that are "
                 "sparse, nested or inside a torch.func transform are not");
  }
  require_no_tangent(name, object_);
  require_type(type_->dtype != DType::kBytes || !nb::cast<bool>(object_.attr("is_quantized")), name,
               " is a quantized tensor; pass its int_repr()");

  const auto offset = nb::cast<Address>(object_.attr(pytorch.storage_offset)());
  if (address_ > offset * type_->num_bytes || product(shape_) == 0) return;
  // Autograd may pass a gradient that stands for zeros.
  require_type(nb::cast<bool>(object_.attr("_is_zerotensor")()), name,
               " has no memory: its storage was freed, or it is being traced");
  *this = Tensor(pytorch.module.attr("zeros")(to_tuple(shape_), nb::arg("dtype") = type_->object,
                                              nb::arg("device") = device));
}

Tensor::Tensor(nb::object made) : object_(std::move(made)) { read_form(); }

void Tensor::read_form() {
  type_ = &element_type(nb::object(object_.attr(torch().dtype)));
  shape_ = to_shape(nb::object(object_.attr(torch().shape)));
  address_ = address_of(object_);
}

Shape Tensor::with_leading(Shape front, std::size_t leading) const {
  const auto row = std::span(shape_).subspan(leading);
  front.insert(front.end(), row.begin(), row.end());
  return front;
}

RowFormat Tensor::row_format(std::size_t leading) const {
  return {type_->dtype, product(std::span(shape_).subspan(leading)) * type_->num_bytes,
          type_->type_id};
}

bool Tensor::has_lazy_values() const {
  return nb::cast<bool>(object_.attr(torch().is_neg)()) ||
         (type_->is_complex && nb::cast<bool>(object_.attr("is_conj")()));
}

bool Tensor::is_contiguous() const { return nb::cast<bool>(object_.attr(torch().is_contiguous)()); }

std::optional<std::int64_t> Tensor::row_pitch(std::size_t leading) const {
  if (is_contiguous()) return row_format(leading).row_bytes;
  const Shape strides = to_shape(object_.attr(torch().stride)());
  // Whether dimensions `begin` to `end` run through memory as one would, in steps of `step`.
  const auto are_even = [&](std::size_t begin, std::size_t end, std::int64_t step) {
    for (std::size_t i = end; i-- > begin; step *= shape_[i]) {
      if (shape_[i] != 1 && strides[i] != step) return false;
    }
    return true;
  };
  const std::int64_t pitch = strides[leading - 1];
  if (!are_even(leading, shape_.size(), 1) || !are_even(0, leading, pitch)) return std::nullopt;
  return pitch * type_->num_bytes;
}

void Tensor::require_shape(const char* name, const Shape& wanted) const {
  if (shape_ == wanted) return;
  throw std::invalid_argument(
      concat(name, " has shape ", to_text(shape_), "; it must be ", to_text(wanted)));
}

void Tensor::require_leading(const char* name, const Shape& wanted, const char* counted) const {
  if (shape_.size() >= wanted.size() && std::equal(wanted.begin(), wanted.end(), shape_.begin()))
    return;
  throw std::invalid_argument(concat(name, " has shape ", to_text(shape_), ", but there are ",
                                     wanted[0], wanted.size() > 1 ? concat(" x ", wanted[1]) : "",
                                     " ", counted));
}

}  // namespace fanfold
