// The parts of PyTorch's Python interface that a call uses, looked up once. Nothing links PyTorch.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

#include "fanfold/payload.hpp"

namespace fanfold {

namespace nb = nanobind;

/// What a torch.dtype means to the core.
struct ElementType {
  nb::handle object;
  DType dtype;
  std::uint16_t type_id;
  int num_bytes;
  bool is_complex;
  bool is_floating_point;
};

struct PyTorch {
  static nb::object intern(const char* text) { return nb::steal(PyUnicode_InternFromString(text)); }

  nb::module_ module = nb::module_::import_("torch");
  nb::object tensor_class = module.attr("Tensor");
  nb::object parameter_class = module.attr("nn").attr("Parameter");
  nb::object empty = module.attr("empty");
  nb::object uint8 = module.attr("uint8");
  nb::object int64 = module.attr("int64");
  nb::object float32 = module.attr("float32");
  nb::object is_inference_mode_enabled = module.attr("is_inference_mode_enabled");
  nb::object forward_ad = nb::module_::import_("torch.autograd.forward_ad");
  nb::object increment_version = module.attr("autograd").attr("graph").attr("increment_version");
  // These have no public form that is cheap enough for every call.
  nb::object inference_mode = module.attr("_C").attr("_InferenceMode");
  /// None once PyTorch has dropped TorchScript.
  nb::object is_jit_tracing = nb::getattr(module.attr("_C"), "_is_tracing", nb::none());
  nb::object num_dispatch_modes = module.attr("_C").attr("_len_torch_dispatch_stack");
  nb::object has_function_modes = module.attr("_C").attr("_is_torch_function_mode_enabled");

  // Attribute names, which would otherwise be made and hashed in every call.
  nb::object current_level = intern("_current_level");
  nb::object data_ptr = intern("data_ptr");
  nb::object device = intern("device");
  nb::object dtype = intern("dtype");
  nb::object enter = intern("__enter__");
  nb::object exit = intern("__exit__");
  nb::object is_contiguous = intern("is_contiguous");
  nb::object is_neg = intern("is_neg");
  nb::object record_stream = intern("record_stream");
  nb::object shape = intern("shape");
  nb::object storage_offset = intern("storage_offset");
  nb::object stride = intern("stride");
};

const PyTorch& torch();
const ElementType& element_type(nb::handle dtype);

/// Throws if a tracer is recording operators. It would see a call's allocations and not the call.
void require_no_tracer();

/// What is allocated in its scope can be used outside inference mode, in autograd too.
class OutsideInferenceMode {
 public:
  OutsideInferenceMode();
  OutsideInferenceMode(const OutsideInferenceMode&) = delete;
  OutsideInferenceMode& operator=(const OutsideInferenceMode&) = delete;
  ~OutsideInferenceMode();

 private:
  nb::object guard_;
};

/// The Python classes and functions of the package that the module needs in turn.
struct Package {
  nb::object plan_class = nb::module_::import_("fanfold.plan").attr("Plan");
  nb::object spec_class = nb::module_::import_("fanfold.plan").attr("PlanSpec");
  nb::object table_class = nb::module_::import_("fanfold.plan").attr("PlacementTable");
  nb::object quantised = nb::module_::import_("fanfold.quantised");
  nb::object native = PyTorch::intern("_native");
};

const Package& package();

}  // namespace fanfold
