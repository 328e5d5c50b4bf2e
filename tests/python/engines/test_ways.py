"""Each layer of a stand-in engine takes the cheapest way that gives what its own loader would."""

import logging
import re
from types import SimpleNamespace

import pytest
import torch
from stand_in import StandIn, layer_of
from torch import nn

import weightcast as wc
from weightcast._engines._contents import Loss
from weightcast._engines._live import LiveModel, like

ROWS, COLUMNS = 64, 256
HALF = ROWS // 2
TENSOR_BYTES = ROWS * COLUMNS * 4


def checkpoint(version):
    generator = torch.Generator().manual_seed(version)
    return {name: torch.randn(ROWS, COLUMNS, generator=generator) for name in ("odd", "plain")}


def copy(layer, whole, own):
    layer.weight.data.copy_(whole[own])


def engine_with(
    load=copy, process=None, build=lambda layer: None, order=iter, finish=lambda module: None
):
    """Two workers, each with half the rows of two layers. The arguments are those of `odd`."""

    class TwoLayers(LiveModel):
        def __init__(self, engine, rank, size):
            layers = {name: layer_of(HALF, COLUMNS) for name in ("odd", "plain")}
            super().__init__(nn.ModuleDict(layers), "{}", torch.device("cpu"), size)
            self.engine, self.own = engine, slice(rank * HALF, (rank + 1) * HALF)
            self.forms = {it: like(it.weight, it.weight.data.to("meta")) for it in layers.values()}
            build(self.module.odd)

        def load(self, tensors):
            for name, tensor in order(tensors):
                (load if name == "odd" else copy)(self.module[name], tensor, self.own)
            finish(self.module)

        def load_time(self, layer):
            return {"weight": self.forms[layer]} if layer in self.forms else {}

        def is_processed(self, layer):
            return process is not None and layer is self.module.odd

        def process(self, layer):
            if self.is_processed(layer):
                process(layer)

        def facts(self):
            return {"in_session": self.engine.is_in_session, "steps_together": False}

    def started_from(version):
        engine = StandIn(2, TwoLayers)
        for model in engine.models:
            model.load(checkpoint(version).items())
            model.process(model.module.odd)
        return engine

    return started_from


def held(engine):
    def values(it):
        if isinstance(it, torch.Tensor):
            return it.tolist(), values(vars(it))
        items = it if isinstance(it, dict) else getattr(it, "__dict__", {})
        return {name: values(item) for name, item in items.items()}

    return [values(model.module) for model in engine.models]


def attach(tensors, engine, **options):
    trainer = wc.Trainer(shards=[wc.Shard.whole(*item) for item in tensors.items()])
    return wc.attach(trainer, [wc.VLLM(engine)], options=wc.Options(**options))


def transposed(layer, whole, own):
    layer.weight.data.view(COLUMNS, HALF).copy_(whole[own].t())


def in_two_halves(layer, whole, own):
    layer.weight.data.copy_(torch.cat(whole[own].chunk(2)[::-1]).contiguous())


def padded(layer, whole, own):
    layer.weight.data[:, :100].copy_(whole[own, :100])
    layer.weight.data[:, 100:].copy_(whole[own, 100:].double())


def with_a_buffer(layer, whole, own):
    """As SGLang's GemmaRMSNorm does."""
    copy(layer, whole, own)
    torch.add(layer.weight.data, 1.0, out=layer.plus_one)


def add_buffer(layer):
    layer.register_buffer("plus_one", torch.ones(HALF, COLUMNS), persistent=False)


def with_an_attribute(layer, whole, own):
    copy(layer, whole, own)
    layer.sums = layer.weight.sum(1)


def rebinding(layer, whole, own):
    layer.weight.data = whole[own].clone()


def steered(layer, whole, own):
    """Made-up values take the first branch, as the trace does, and the checkpoint the second."""
    copy(layer, whole if whole[0, 0].item() != checkpoint(1)["odd"][0, 0] else whole.flip(0), own)


def into_a_dict(layer, whole, own):
    copy(layer, whole, own)
    layer.state["negated"] = -whole[own]


def into_its_kernel(layer, whole, own):
    copy(layer, whole, own)
    layer.quant_method.kernel.negated = -whole[own]


def rebinding_a_buffer(layer, whole, own):
    copy(layer, whole, own)
    layer.plus_one.data = whole[own] + 1


def add_state(layer):
    layer.state, layer.quant_method = {}, SimpleNamespace(kernel=SimpleNamespace())


def by_index(layer, whole, own):
    """As Llama 4's does for its experts."""
    index = torch.arange(ROWS)[own].to(whole.device)
    layer.weight.data.copy_(whole[index] if index[0].item() == own.start else whole[:HALF])


def by_numpy(layer, whole, own):
    layer.weight.data.numpy()[:] = whole.numpy()[own] - whole.numpy().mean()


def unlike_its_trace(layer, whole, own):
    copy(layer, whole if whole.is_meta else whole.flip(1), own)


def reading_beyond_its_trace(layer, whole, own):
    copy(layer, whole + 1 if whole.is_meta else whole.flip(0), own)


@pytest.mark.parametrize(
    ("started_from", "share", "line"),
    [
        (engine_with(), 0.5, None),
        (engine_with(in_two_halves), 0.5, None),
        (engine_with(transposed), 0.5, None),
        (engine_with(by_index), 0.5, None),
        (engine_with(into_a_dict, build=add_state), 0.5, "sets `state`"),
        (engine_with(into_its_kernel, build=add_state), 0.5, "sets `quant_method`"),
        (engine_with(rebinding_a_buffer, build=add_buffer), 1, "cannot be traced"),
        (engine_with(padded), 0.5, "does more than copy"),
        (engine_with(lambda it, whole, own: copy(it, -whole.exp(), own)), 0.5, "computes"),
        (engine_with(lambda it, whole, own: copy(it, whole.half(), own)), 0.5, "does more than"),
        (engine_with(with_a_buffer, build=add_buffer), 0.5, "sets `plus_one`"),
        (engine_with(with_an_attribute), 0.5, "sets `sums`"),
        (engine_with(rebinding), 0.5, "sets `weight`"),
        (engine_with(steered), 1, "whole tensors, because its loader reads the values"),
        (engine_with(unlike_its_trace), 0.5, "otherwise than in its trace"),
        (engine_with(lambda it, whole, own: copy(it, whole.cumsum(0), own)), 1, "computes"),
        (engine_with(reading_beyond_its_trace), 1, "whole tensors, because .* reads more"),
        (engine_with(by_numpy, order=list), 1, "whole tensors, because .* cannot be traced"),
        (engine_with(by_numpy, order=lambda it: list(it)[::-1]), 1, "cannot be traced"),
        (engine_with(by_numpy), 1, "whole tensors, because its loader cannot be traced"),
    ],
)
def test_a_layer_falls_back_alone_and_equals_a_cold_load(caplog, started_from, share, line):
    engine, before = started_from(0), held(started_from(0))
    with caplog.at_level(logging.INFO, "weightcast"), attach(checkpoint(1), engine) as engines:
        assert held(engine) == before
        report = engines.update(1)
        engines.check()
    assert held(engine) == held(started_from(1))
    assert report.bytes_received_max == pytest.approx((0.5 + share) * TENSOR_BYTES, rel=0.01)

    [summary] = caplog.records
    first, *fallbacks = summary.getMessage().splitlines()
    assert f"{report.bytes_received_max / 2**20:.2f} MiB" in first
    assert f"{2 - len(fallbacks)} in place" in first
    assert summary.levelno == (logging.WARNING if "whole" in first else logging.INFO)
    assert [bool(re.search(f"{line}.*: odd$", it)) for it in fallbacks] == [True] * bool(line)


def test_a_loader_that_cannot_be_traced_must_still_write_all_of_its_layer():
    def half_by_numpy(layer, whole, own):
        layer.weight.data.numpy()[:8] = whole.numpy()[own][:8]

    with pytest.raises(wc.EngineError, match=rf"odd.weight \(except {8 * COLUMNS} of"):
        attach(checkpoint(1), engine_with(half_by_numpy)(0))


def test_a_loader_that_has_cached_its_parameter_writes_nothing_while_it_is_tried():
    def cache(layer):
        layer.cache = SimpleNamespace(weight=layer.weight)

    started_from = engine_with(lambda it, whole, own: copy(it.cache, whole + 1, own), build=cache)
    engine = started_from(0)
    with attach(checkpoint(1), engine) as engines:
        assert held(engine) == held(started_from(0))
        engines.update(1)
    assert held(engine) == held(started_from(1))


def test_a_loader_that_ends_with_a_step_over_all_layers_is_given_all_at_once():
    def double(module):
        for layer in module.values():
            layer.weight.data.mul_(2)

    started_from = engine_with(finish=double)
    engine = started_from(0)
    with attach(checkpoint(1), engine) as engines:
        assert held(engine) == held(started_from(0))
        engines.update(1)
        engines.check()
    assert held(engine) == held(started_from(1))


def derive(layer):
    layer.sums = layer.weight.sum(1)


def derive_in_its_kernel(layer):
    layer.quant_method.kernel.sums = layer.weight.sum(1)


def into_a_handle(layer):
    """As vLLM does on a CPU."""
    layer.handle = layer.weight.t().clone()
    layer.weight = nn.Parameter(torch.empty(0), requires_grad=False)


def hang_on_the_parameter(layer):
    layer.weight.doubled = layer.weight * 2


def flip_in_place(layer):
    layer.weight.data.copy_(layer.weight.flip(0))


def flip(layer):
    layer.weight.data = layer.weight.flip(0)


def keep_a_view(layer):
    """As Mamba's mixer does."""
    layer.register_buffer("flat", layer.weight.view(-1), persistent=False)


@pytest.mark.parametrize(
    ("started_from", "reason"),
    [
        (engine_with(process=derive), None),
        (engine_with(process=derive_in_its_kernel, build=add_state), None),
        (engine_with(process=hang_on_the_parameter), None),
        (engine_with(process=into_a_handle), None),
        (engine_with(process=flip_in_place), "changes its weights"),
        (engine_with(process=flip), "changes its weights"),
        (engine_with(process=flip, build=keep_a_view), "moves its weights"),
    ],
)
def test_a_delta_reaches_a_layer_unless_post_processing_changes_it(caplog, started_from, reason):
    engine, tensors = started_from(0), checkpoint(1)
    with (
        caplog.at_level(logging.INFO, "weightcast"),
        attach(tensors, engine, delta=True) as engines,
    ):
        assert held(engine) == held(started_from(0))
        engines.update(1)
        for tensor in tensors.values():
            tensor[-1, -1] += 1
        nearly = engines.update(2)
        for name, tensor in checkpoint(1).items():
            tensors[name].copy_(tensor)
        engines.update(3)
        engines.check()
    assert held(engine) == held(started_from(1))
    assert sum(nearly.dense_bytes.values()) == (TENSOR_BYTES if reason else 0)
    assert (f"Post-processed, because post-processing {reason}: odd" in caplog.text) == bool(reason)


@pytest.mark.parametrize("is_reported", [True, False])
def test_the_update_after_a_sleep_that_drops_the_weights_is_dense(is_reported):
    started_from = engine_with(process=derive)
    engine = started_from(0)
    with attach(checkpoint(1), engine, delta=True) as engines:
        engines.update(1)
        engine.models[1].module.plain.weight.data.zero_()
        if is_reported:
            engine.models[1].contents.lose(Loss("a sleep"))
        assert engines.update(2).dense_bytes == {"weights_lost": 2 * TENSOR_BYTES}
        assert not engines.update(3).dense_bytes
    assert held(engine) == held(started_from(1))
