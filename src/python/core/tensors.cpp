// Tensors, shards and checkpoints.
#include "python/core/tensors.hpp"

#include <torch/csrc/autograd/python_variable.h>

#include "python/core/module.hpp"
#include "weightcast/checkpoint.hpp"

namespace weightcast::python {

bool is_tensor(py::handle object) { return THPVariable_Check(object.ptr()); }

at::Tensor Converter<at::Tensor>::read(py::handle object) {
  if (!is_tensor(object)) {
    refuse(object, "a torch.Tensor");
  }
  const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
  if (tensor.unsafeGetTensorImpl()->is_python_dispatch()) {
    throw UsageError("a " + type_name(object) +
                     " wraps other tensors, so its memory cannot be read as it is. For a model of "
                     "DTensors, use weightcast.from_module; otherwise give the plain tensor");
  }
  return tensor;
}

py::object Converter<at::Tensor>::write(const at::Tensor& value) {
  PyObject* const tensor = THPVariable_Wrap(value);
  if (!tensor) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(tensor);
}

DType Converter<DType>::read(py::handle object) {
  if (!THPDtype_Check(object.ptr())) {
    refuse(object, "a torch.dtype");
  }
  return to_dtype(object.cast<at::ScalarType>());
}

py::object Converter<DType>::write(const DType& value) { return py::cast(to_scalar_type(value)); }

at::Device Converter<at::Device>::read(py::handle object) {
  return py::module_::import("torch").attr("device")(object).cast<at::Device>();
}

NamedTensor Converter<NamedTensor>::read(py::handle object) {
  if (!(py::isinstance<py::tuple>(object) || py::isinstance<py::list>(object)) ||
      py::len(object) != 2) {
    refuse(object, "a pair (name, tensor)");
  }
  const py::tuple pair(py::reinterpret_borrow<py::object>(object));
  const auto name = python::read<std::string>(pair[0]);
  return {name, read_at<at::Tensor>(pair[1], name)};
}

template <>
struct Converter<Checkpoint> : Wrapped<Checkpoint> {};

void bind_tensors(py::module_& module) {
  module.def(
      "check_tensor",
      [](py::handle name, py::handle tensor) {
        std::ignore = read_at<at::Tensor>(tensor, read<std::string>(name));
      },
      "name"_a, "tensor"_a);
  module.def("shards_of", bridge(&shards_of), "local"_a, "data"_a);

  py::class_<Checkpoint>(module, "Checkpoint",
                         "A folder of safetensors files. See weightcast/checkpoint.hpp.")
      .def_static("open", bridge(&Checkpoint::open), "folder"_a, "expected"_a = py::tuple())
      .def("tensors", bridge(&Checkpoint::tensors))
      .def("read", bridge(&Checkpoint::read), "shard"_a)
      .def("fingerprint", bridge(&Checkpoint::fingerprint));
  module.def(
      "write_safetensors",
      [](py::handle path, const py::object& tensors) {
        bridge (&write_safetensors)(
            path, py::hasattr(tensors, "items") ? tensors.attr("items")() : tensors);
      },
      "path"_a, "tensors"_a);
}

}  // namespace weightcast::python
