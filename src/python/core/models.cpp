// Models, and the tables that make a family.
#include "plan/names.hpp"
#include "python/core/descriptions.hpp"
#include "python/core/module.hpp"
#include "weightcast/family.hpp"
#include "weightcast/model.hpp"

namespace weightcast::python {

template <>
struct Converter<Config> : Wrapped<Config> {};

template <>
struct Converter<Model> : Wrapped<Model> {};

template <>
struct Converter<Split> : Named<Split> {
  static constexpr auto kClass = "Split";
  static constexpr std::array kNames{"none", "rows", "columns", "kv_heads", "vocabulary"};
};

template <>
struct Converter<Place> : Named<Place> {
  static constexpr auto kClass = "Place";
  static constexpr std::array kNames{"first_stage", "layers", "last_stage"};
};

template <>
struct Converter<Size> : Mirrored<Size> {
  static constexpr auto kClass = "Size";
  static constexpr std::tuple kFields{Field{"value", &Size::value}, Field{"name", &Size::name}};
};

template <>
struct Converter<Row> : Mirrored<Row> {
  static constexpr auto kClass = "Row";
  static constexpr std::tuple kFields{Field{"name", &Row::name},
                                      Field{"shape", &Row::shape},
                                      Field{"megatron", &Row::megatron},
                                      Field{"vllm", &Row::vllm},
                                      Field{"split", &Row::split},
                                      Field{"units", &Row::units},
                                      Field{"role", &Row::role},
                                      Field{"float32", &Row::float32},
                                      Field{"tied_to", &Row::tied_to},
                                      Field{"head", &Row::head},
                                      Field{"segments", &Row::segments},
                                      Field{"gated", &Row::gated},
                                      Field{"shared_expert", &Row::shared_expert}};
};

template <>
struct Converter<Block> : Mirrored<Block> {
  static constexpr auto kClass = "Block";
  static constexpr std::tuple kFields{Field{"rows", &Block::rows}, Field{"place", &Block::place},
                                      Field{"in_layer", &Block::in_layer},
                                      Field{"experts", &Block::experts}};
};

template <>
struct Converter<Table> : Mirrored<Table> {
  static constexpr auto kClass = "Table";
  static constexpr std::tuple kFields{
      Field{"blocks", &Table::blocks},
      Field{"ignored_suffixes", &Table::ignored_suffixes},
      Field{"ignored_layers", &Table::ignored_layers},
      Field{"max_rollout_tp", &Table::max_rollout_tp},
      Field{"ignored_prefixes", &Table::ignored_prefixes},
      Field{"layers", &Table::layers},
      Field{"layer_prefix", &Table::layer_prefix},
      Field{"megatron_layer_prefix", &Table::megatron_layer_prefix}};
};

template <>
struct Converter<Family> : Mirrored<Family> {
  static constexpr auto kClass = "Family";
  static constexpr std::tuple kFields{Field{"name", &Family::name}, Field{"table", &Family::table},
                                      Field{"architecture", &Family::architecture},
                                      Field{"defaults", &Family::defaults}};
};

template <>
struct Converter<TrainerSizes> : Mirrored<TrainerSizes> {
  static constexpr auto kClass = "TrainerSizes";
  static constexpr std::tuple kFields{Field{"tp", &TrainerSizes::tp},
                                      Field{"pp", &TrainerSizes::pp},
                                      Field{"vpp", &TrainerSizes::vpp},
                                      Field{"dp", &TrainerSizes::dp},
                                      Field{"ep", &TrainerSizes::ep},
                                      Field{"etp", &TrainerSizes::etp},
                                      Field{"first_layers", &TrainerSizes::first_layers},
                                      Field{"last_layers", &TrainerSizes::last_layers}};
};

template <>
struct Converter<RolloutSizes> : Mirrored<RolloutSizes> {
  static constexpr auto kClass = "RolloutSizes";
  static constexpr std::tuple kFields{
      Field{"tp", &RolloutSizes::tp}, Field{"pp", &RolloutSizes::pp},
      Field{"ep", &RolloutSizes::ep}, Field{"replicas", &RolloutSizes::replicas},
      Field{"dp", &RolloutSizes::dp}};
};

namespace {

/// For a method of Config that takes a field's name.
template <class Result>
auto by_field(Result (Config::*method)(std::string_view) const) {
  return bridge(std::function<Result(const Config&, const std::string&)>(method));
}

/// `make` takes a source, and a Family or the name of one.
template <class Source>
auto by_family(auto make) {
  return [make](py::handle source, py::handle family) {
    if (family.is_none() || py::isinstance<py::str>(family)) {
      return bridge([&](const Source& from, const std::optional<std::string>& name) {
        return make(from, name.value_or(""));
      })(source, family);
    }
    return bridge(std::function<Model(const Source&, const Family&)>(make))(source, family);
  };
}

void bind_config(py::module_& module) {
  py::class_<Config>(module, "Config", "The fields of a config.json. See weightcast/family.hpp.")
      .def_property_readonly("origin", bridge(&Config::origin))
      .def("has", by_field(&Config::has), "field"_a)
      .def("size",
           bridge([](const Config& config, const std::string& field,
                     const std::optional<Size>& fallback) {
             return fallback ? config.size(field, *fallback) : config.size(field);
           }),
           "field"_a, "fallback"_a = py::none())
      .def("count", by_field(&Config::count), "field"_a)
      .def("counts", by_field(&Config::counts), "field"_a)
      .def("flag", by_field(&Config::flag), "field"_a)
      .def("string", by_field(&Config::string), "field"_a)
      .def("strings", by_field(&Config::strings), "field"_a)
      .def("object", by_field(&Config::object), "field"_a)
      .def("fields", bridge(&Config::fields))
      .def("refuse", by_field(&Config::refuse), "reason"_a);
}

void bind_blocks(py::module_& module) {
  module.def("embedding", bridge(&blocks::embedding), "config"_a);
  module.def("head", bridge(&blocks::head), "config"_a);
  module.def("attention",
             bridge([](const Config& config, bool qkv_bias, bool output_bias, bool qk_norm,
                       bool output_gate) {
               return blocks::attention(config, {qkv_bias, output_bias, qk_norm, output_gate});
             }),
             "config"_a, py::kw_only(), "qkv_bias"_a = false, "output_bias"_a = false,
             "qk_norm"_a = false, "output_gate"_a = false);
  module.def("latent_attention", bridge(&blocks::latent_attention), "config"_a);
  module.def("gated_delta_net", bridge(&blocks::gated_delta_net), "config"_a, py::kw_only(),
             "quantised"_a = false);
  module.def("dense_mlp", bridge(&blocks::dense_mlp), "config"_a, py::kw_only(), "bias"_a = false);

  const blocks::Experts usual;
  module.def(
      "experts",
      bridge([](const Config& config, const Size& count, const Size& intermediate,
                const std::optional<Size>& shared_intermediate, bool router_bias,
                const std::string& name, const std::string& gate, const std::string& up,
                const std::string& down, const std::string& shared, bool shared_gate) {
        return blocks::experts(config, {count, intermediate, shared_intermediate.value_or(Size()),
                                        router_bias, name, gate, up, down, shared, shared_gate});
      }),
      "config"_a, py::kw_only(), "count"_a, "intermediate"_a, "shared_intermediate"_a = py::none(),
      "router_bias"_a = false, "module"_a = usual.module, "gate"_a = usual.gate, "up"_a = usual.up,
      "down"_a = usual.down, "shared"_a = usual.shared, "shared_gate"_a = false);
}

}  // namespace

void bind_models(py::module_& module) {
  bind_config(module);
  bind_blocks(module);
  module.def("built_in_families", bridge(&built_in_families));
  module.def(
      "explain_names",
      bridge([](const std::vector<std::string>& offered, const std::vector<std::string>& wanted) {
        return plan::explain_names(offered, wanted);
      }),
      "offered"_a, "wanted"_a);

  py::class_<Model>(module, "Model",
                    "A model's tensors, and how each side shards them. See weightcast/model.hpp.")
      .def_static("open",
                  by_family<std::filesystem::path>([](const auto& folder, const auto& family) {
                    return Model::open(folder, family);
                  }),
                  "folder"_a, "family"_a = py::none())
      .def_static("parse", by_family<std::string>([](const auto& json, const auto& family) {
                    return Model::parse(json, family);
                  }),
                  "json"_a, "family"_a = py::none())
      .def_property_readonly("family", bridge(&Model::family))
      .def("tensors", bridge(&Model::tensors))
      .def(
          "adopt",  // with the GIL, since other threads copy the model under it
          [](Model& model, py::handle stored) {
            model.adopt(read<std::vector<TensorSpec>>(stored));
          },
          "stored"_a)
      .def("ignored", bridge(&Model::ignored))
      .def(
          "check",
          [](const Model& model, py::handle sizes) {
            if (py::isinstance(sizes, from_package("RolloutSizes"))) {
              model.check(read<RolloutSizes>(sizes));
            } else {
              model.check(read<TrainerSizes>(sizes));
            }
          },
          "sizes"_a)
      .def("trainer_tensors", bridge(&Model::trainer_tensors), "sizes"_a, "rank"_a)
      .def("rollout_tensors", bridge(&Model::rollout_tensors), "sizes"_a, "rank"_a);
}

}  // namespace weightcast::python
