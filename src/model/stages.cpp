#include "model/stages.hpp"

#include <string>
#include <utility>

#include "base/text.hpp"
#include "model/rules.hpp"
#include "weightcast/error.hpp"

namespace weightcast::model::megatron {

Stages::Stages(const Catalog& catalog, const TrainerSizes& sizes)
    : sizes_(sizes), lap_(catalog.layer_count().value / sizes.vpp) {
  check_rules(catalog, {kSide, "pp", sizes.pp}, {{catalog.layer_count(), Rule::Kind::at_most}});
  if (sizes.vpp > 1 && sizes.pp == 1) {
    throw ModelError(text("trainer vpp=", sizes.vpp,
                          " interleaves pipeline stages, but pp=1; raise pp, or use vpp=1"));
  }
  if (sizes.first_layers == 0 && sizes.last_layers == 0) {
    share_out(catalog);
  } else {
    follow(catalog);
  }
}

Range Stages::layers(int stage, int chunk) const {
  const std::int64_t lap_begins = chunk * lap_;
  const auto begin_of = [&](int at) { return at == 0 ? 0 : first_ + ((at - 1) * middle_); };
  return {lap_begins + begin_of(stage),
          lap_begins + (stage == sizes_.pp - 1 ? lap_ : begin_of(stage + 1))};
}

/// The first and last stages also hold the embedding and the head, so they get fewer layers, unless
/// that would leave one of them with none.
void Stages::share_out(const Catalog& catalog) {
  const Size all = catalog.layer_count();
  const int pp = sizes_.pp;
  check_rules(catalog, {kSide, "vpp", sizes_.vpp},
              {{{all.value / pp, text(all, " / pp=", pp)}, Rule::Kind::at_most}, {all}});
  middle_ = (lap_ + pp - 1) / pp;
  if (lap_ - ((pp - 2) * middle_) < 2) {
    middle_ = lap_ / pp;
  }
  first_ = (lap_ - ((pp - 2) * middle_) + 1) / 2;
}

void Stages::follow(const Catalog& catalog) {
  std::string given = text("trainer pp=", sizes_.pp);
  std::int64_t layers_left = catalog.layer_count().value;
  int stages_left = sizes_.pp;
  std::vector<Rule> vpp_rules;
  for (const auto& [name, count] : {std::pair("first_layers", sizes_.first_layers),
                                    std::pair("last_layers", sizes_.last_layers)}) {
    if (count != 0) {
      check_product({{kSide, name, count}});
      given += text(",", name, "=", count);
      layers_left -= count;
      --stages_left;
      vpp_rules.push_back({{count, name}});
    }
  }
  if (sizes_.pp == 1) {
    throw ModelError(text(given, " has only one stage; raise pp, or give no numbers of layers"));
  }
  if (stages_left == 0 ? layers_left != 0 : layers_left <= 0 || layers_left % stages_left != 0) {
    throw ModelError(text(given, " leaves ", layers_left, " of ", catalog.layer_count(), " in ",
                          catalog.config, " for the other ", stages_left,
                          " stages, which must have equal shares, and none empty; change the "
                          "numbers of layers, or give none"));
  }
  const std::int64_t share = stages_left == 0 ? 0 : layers_left / stages_left;
  vpp_rules.push_back({{share, "the layers of each other stage"}});
  check_rules(catalog, {kSide, "vpp", sizes_.vpp}, vpp_rules);
  middle_ = share / sizes_.vpp;
  first_ = sizes_.first_layers == 0 ? middle_ : sizes_.first_layers / sizes_.vpp;
}

}  // namespace weightcast::model::megatron
