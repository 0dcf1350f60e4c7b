#include "pytorch.hpp"

#include <nanobind/stl/string.h>

#include <string>
#include <unordered_map>

#include "common/text.hpp"

namespace fanfold {
namespace {

/// Made on first use and never destroyed, since the interpreter ends before static objects do.
/// A static's own guard could deadlock: importing lets go of the GIL.
template <class T>
const T& immortal() {
  static const T* instance = nullptr;
  if (instance == nullptr) instance = new T;
  return *instance;
}

}  // namespace

const PyTorch& torch() { return immortal<PyTorch>(); }
const Package& package() { return immortal<Package>(); }

const ElementType& element_type(nb::handle dtype) {
  // PyTorch's types are singletons that it never frees.
  static auto& known = *new std::unordered_map<PyObject*, ElementType>;
  if (const auto found = known.find(dtype.ptr()); found != known.end()) return found->second;

  const nb::str name(nb::str(dtype).attr("removeprefix")("torch."));
  const DType listed = dtype_from_name(name.c_str());
  const auto checksum =
      nb::cast<std::uint32_t>(nb::module_::import_("zlib").attr("crc32")(name.attr("encode")()));
  const ElementType type{dtype,
                         listed,
                         static_cast<std::uint16_t>(listed == DType::kBytes ? checksum | 1 : 0),
                         nb::cast<int>(dtype.attr("itemsize")),
                         nb::cast<bool>(dtype.attr("is_complex")),
                         nb::cast<bool>(dtype.attr("is_floating_point"))};
  return known.emplace(dtype.ptr(), type).first->second;
}

void require_no_tracer() {
  const PyTorch& pytorch = torch();
  const bool has_modes = nb::cast<int>(pytorch.num_dispatch_modes()) > 0 ||
                         nb::cast<bool>(pytorch.has_function_modes());
  const auto has_fx_tracer = [] {
    return !nb::module_::import_("torch.fx.experimental.proxy_tensor")
                .attr("get_proxy_mode")()
                .is_none();
  };
  const bool is_jit_tracing =
      !pytorch.is_jit_tracing.is_none() && nb::cast<bool>(pytorch.is_jit_tracing());
  require(!is_jit_tracing && !(has_modes && has_fx_tracer()),
          "torch.jit.trace and make_fx cannot record this call; use torch.compile or torch.export");
}

OutsideInferenceMode::OutsideInferenceMode() {
  if (!nb::cast<bool>(torch().is_inference_mode_enabled())) return;
  guard_ = torch().inference_mode(false);
  guard_.attr(torch().enter)();
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has already loaded torch()
OutsideInferenceMode::~OutsideInferenceMode() {
  if (!guard_.is_valid()) return;
  const nb::error_scope pending;
  Py_XDECREF(PyObject_CallMethodObjArgs(guard_.ptr(), torch().exit.ptr(), Py_None, Py_None, Py_None,
                                        nullptr));
}

}  // namespace fanfold
