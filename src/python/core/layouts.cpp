// Layouts of either language, as the other sees them.
#include "weightcast/layouts.hpp"

#include "python/core/module.hpp"
#include "python/core/quantisation.hpp"
#include "python/core/tensors.hpp"

namespace weightcast::python {

template <>
struct Converter<Overwrite> : Named<Overwrite> {
  static constexpr auto kClass = "Overwrite";
  static constexpr std::array kNames{"whole", "part"};
};

template <>
struct Converter<Fp8Scales> : Named<Fp8Scales> {
  static constexpr std::array kNames{"block", "block_ue8m0", "channel", "tensor"};
};

namespace {

/// Canonical tensors, with the Python objects from which they were read, if those were kept.
struct KeptTensors {
  const std::vector<LocalTensor>& tensors;
  const Held& objects;
};

struct KeptParameter {
  const Parameter& parameter;
  const Held& canonical;
};

}  // namespace

template <>
struct Converter<KeptTensors> {
  static py::object write(const KeptTensors& kept) {
    return kept.objects ? py::list(python::write(kept.objects)) : python::write(kept.tensors);
  }
};

template <>
struct Converter<KeptParameter> {
  static py::object write(const KeptParameter& kept) {
    const auto& [name, canonical, runtime, layout] = kept.parameter;
    return from_package("Parameter")(python::write(name),
                                     python::write(KeptTensors{canonical, kept.canonical}),
                                     python::write(runtime), python::write(layout));
  }
};

namespace {

/// A subclass of `weightcast.Layout`, which this keeps alive.
class PythonLayout final : public Layout {
 public:
  /// A layout that serves one parameter keeps that one's `canonical` tensors, and hands them back.
  /// Converting their parts at every call would take seconds for a model with many experts.
  explicit PythonLayout(py::handle layout, Held canonical = nullptr)
      : layout_(hold(layout)),
        canonical_(std::move(canonical)),
        in_place_(read_at<bool>(layout.attr("in_place")(), "in_place()")),
        invertible_(read_at<bool>(layout.attr("invertible")(), "invertible()")),
        stageable_(read_at<bool>(layout.attr("stageable")(), "stageable()")),
        runtime_specs_(hold(layout.attr("runtime_specs"))),
        restore_(hold(layout.attr("restore"))),
        post_process_(hold(layout.attr("post_process"))) {}

  [[nodiscard]] const Held& object() const { return layout_; }

  [[nodiscard]] bool in_place() const override { return in_place_; }
  [[nodiscard]] bool invertible() const override { return invertible_; }
  [[nodiscard]] bool stageable() const override { return stageable_; }

  [[nodiscard]] std::vector<TensorSpec> runtime_specs(
      const std::vector<LocalTensor>& canonical) const override {
    return call_back<std::vector<TensorSpec>>(runtime_specs_, KeptTensors{canonical, canonical_});
  }
  [[nodiscard]] Tensors restore(const Parameter& parameter, Overwrite overwrite) const override {
    return call_back<Tensors>(restore_, KeptParameter{parameter, canonical_}, overwrite);
  }
  void post_process(const Parameter& parameter, const Tensors& canonical) const override {
    call_back<void>(post_process_, KeptParameter{parameter, canonical_}, canonical);
  }

 private:
  Held layout_;
  Held canonical_;
  bool in_place_;
  bool invertible_;
  bool stageable_;
  Held runtime_specs_;
  Held restore_;
  Held post_process_;
};

/// One of the library's. Python registers it as a subclass of `weightcast.Layout`.
struct BuiltInLayout {
  SharedLayout layout;
};

template <class Result, class... Argument>
auto forward(Result (Layout::*method)(Argument...) const) {
  return bridge(std::function<Result(const SharedLayout&, Argument...)>(method));
}

}  // namespace

Quantisation::Block Converter<Quantisation::Block>::read(py::handle object) {
  const auto sides = python::read<std::vector<std::optional<std::int64_t>>>(object);
  if (sides.size() != 2) {
    refuse(object, "a pair of rows and columns");
  }
  return {sides[0].value_or(Quantisation::Block::kAll),
          sides[1].value_or(Quantisation::Block::kAll)};
}

py::object Converter<Quantisation::Block>::write(const Quantisation::Block& value) {
  const auto side = [](std::int64_t size) {
    return python::write(size == Quantisation::Block::kAll ? std::nullopt : std::optional(size));
  };
  return py::make_tuple(side(value.rows), side(value.columns));
}

SharedLayout Converter<SharedLayout>::read(py::handle object) {
  if (py::isinstance<BuiltInLayout>(object)) {
    return object.cast<const BuiltInLayout&>().layout;
  }
  if (!py::isinstance(object, from_package("Layout"))) {
    refuse(object, "an instance of weightcast.Layout");
  }
  return std::make_shared<PythonLayout>(object);
}

py::object Converter<SharedLayout>::write(const SharedLayout& value) {
  const auto* own = dynamic_cast<const PythonLayout*>(value.get());
  return own ? python::write(own->object()) : py::cast(BuiltInLayout{value});
}

Parameter Converter<Parameter>::read(py::handle object) {
  Parameter parameter = Mirrored::read(object);
  if (dynamic_cast<const PythonLayout*>(parameter.layout.get()) != nullptr) {
    const py::tuple canonical(object.attr("canonical"));
    if (canonical.size() == parameter.canonical.size()) {  // an iterator has been used up
      parameter.layout = std::make_shared<PythonLayout>(object.attr("layout"), hold(canonical));
    }
  }
  return parameter;
}

void bind_layouts(py::module_& module) {
  py::class_<BuiltInLayout>(module, "BuiltInLayout")
      .def("in_place", forward(&Layout::in_place))
      .def("invertible", forward(&Layout::invertible))
      .def("stageable", forward(&Layout::stageable))
      .def("runtime_specs", forward(&Layout::runtime_specs), "canonical"_a)
      .def("restore", forward(&Layout::restore), "parameter"_a, "overwrite"_a)
      .def("post_process", forward(&Layout::post_process), "parameter"_a, "canonical"_a);
  module.def("default_restore", bridge([](const Parameter& parameter, Overwrite overwrite) {
               return parameter.layout->Layout::restore(parameter, overwrite);
             }),
             "parameter"_a, "overwrite"_a);

  module.def("check_quantisation", bridge(&Quantisation::check), "quantisation"_a);
  module.def("needs_largest", bridge(&Quantisation::needs_largest), "quantisation"_a);
  module.def("quantised_outputs", bridge(&Quantisation::outputs), "quantisation"_a, "weight"_a);
  module.def("quantise",
             bridge([](const Quantisation& quantisation, const at::Tensor& weight,
                       const std::optional<at::Tensor>& largest) {
               return quantise(quantisation, weight, largest.value_or(at::Tensor()));
             }),
             "quantisation"_a, "weight"_a, "largest"_a);

  const py::object plain = write(plain_layout());
  module.def("plain_layout", [plain] { return py::object(plain); });
  module.def("layout_rule", bridge([](const std::string& names) { return layout_rule(names); }),
             "names"_a);
  module.def("quantised_layout", bridge(&quantised_layout), "quantisation"_a);
  module.def("fp8_layout", bridge(&fp8_layout), "scales"_a = "block");
  module.def("int4_layout", bridge(&int4_layout));
  module.def("stored_fp8_layout", bridge(&stored_fp8_layout));
  module.def("transposed_layout", bridge(&transposed_layout), "first"_a = plain);
  module.def("flashinfer_layout", bridge(&flashinfer_layout));
  module.def("mla_layout", bridge(&mla_layout), "first"_a = plain);

  module.def("parameter_from_shards", bridge(&Parameter::from_shards), "name"_a, "shards"_a);
  module.def("allocate_parameter", bridge(&Parameter::allocate), "canonical"_a, "layout"_a,
             "device"_a);
  module.def(
      "allocate_parameters",
      bridge([](std::vector<LocalTensor> tensors, const LayoutRule& rule, at::Device device) {
        return allocate_parameters(std::move(tensors), rule ? rule : layout_rule("plain"), device);
      }),
      "tensors"_a, "rule"_a = py::none(), "device"_a = "cpu");
}

}  // namespace weightcast::python
