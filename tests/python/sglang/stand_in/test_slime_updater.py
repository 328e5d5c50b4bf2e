"""examples/slime_updater.py, with stand-ins for slime's gatherer, its Ray actors and SGLang."""

import runpy
import sys
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from jobs import LOADER, folder_with_config
from stand_in_model import checkpoint

import weightcast as wc

EXAMPLE = Path(__file__).parents[4] / "examples" / "slime_updater.py"
PACKAGE = "slime.backends.megatron_utils.update_weight"
LIVE = checkpoint(7)  # The reference model, which slime has loaded into the same modules.


class StandInGatherer:
    def __init__(self, *, args, model, model_name, quantization_config):
        pass

    def get_hf_weight_chunks(self, megatron_local_weights):
        pairs = list(megatron_local_weights.items())
        return (pairs[at : at + 5] for at in range(0, len(pairs), 5))


def beside_a_stage(monkeypatch, *refusals):
    """Stands in for a second rank, which has these refusals in turn."""
    refusals = iter(refusals)

    def all_gather_object(gathered, own):
        gathered[:] = [own, next(refusals, None)]

    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(torch.distributed, "all_gather_object", all_gather_object)


@pytest.fixture
def make_updater(monkeypatch, tmp_path):
    util = SimpleNamespace(get_node_ip_address=lambda: "127.0.0.1")
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(get=list, util=util))
    gatherer = SimpleNamespace(HfWeightIteratorDirect=StandInGatherer)
    common = SimpleNamespace(named_params_and_buffers=lambda args, model: LIVE.items())
    monkeypatch.setitem(sys.modules, f"{PACKAGE}.hf_weight_iterator_direct", gatherer)
    monkeypatch.setitem(sys.modules, f"{PACKAGE}.common", common)
    monkeypatch.setattr(wc, "check_megatron", lambda chunks, config, config_differences: None)
    beside_a_stage(monkeypatch)
    updater = runpy.run_path(EXAMPLE)["UpdateWeightWithWeightcast"]

    def make(weights, config=None, **flags):
        folder = folder_with_config(tmp_path, **config or {})
        args = Namespace(hf_checkpoint=folder, sglang_admin_api_key="secret", **flags)
        return updater(args, ["chunk"], lambda: weights, model_name="m", quantization_config=None)

    return make


def connect(updater, *urls):
    actors = [SimpleNamespace(get_url=SimpleNamespace(remote=lambda it=it: it)) for it in urls]
    updater.connect_rollout_engines(
        actors, None, engine_gpu_counts=[], engine_gpu_offsets=[], engine_parallel_configs=[]
    )


@pytest.mark.parametrize(
    ("dialect", "loaders"), [("slime", []), ("slime", [LOADER]), ("session", [LOADER])]
)
def test_it_updates_engines_and_those_that_replace_them(serve, make_updater, dialect, loaders):
    kept, lost, new = (serve(dialect, tp=2, custom_weight_loader=loaders) for _ in range(3))
    weights = checkpoint(1)
    updater = make_updater(
        weights, offload_train=True, colocate=bool(loaders), sglang_custom_weight_loader=loaders
    )
    connect(updater, kept.url, None, lost.url)  # an engine's further nodes have no URL
    updater.update_weights()
    assert all(it.holds(1) and it.version == "1" for it in (kept, lost))
    assert updater.pop_metrics()["weightcast/changed"]
    assert not updater.pop_metrics()

    lost.is_dead = True
    weights.update(checkpoint(2))
    connect(updater, kept.url, new.url)
    updater.update_weights()
    updater.disconnect_rollout_engines()
    assert all(it.holds(2) and it.version == "2" and not it.is_paused for it in (kept, new))
    assert ("update_weights_from_tensor" in new.log) == bool(loaders)


@pytest.mark.parametrize(("is_known", "other_stage"), [(True, None), (False, None), (True, "mtp")])
def test_it_sends_the_actor_and_gathers_only_if_from_megatron_refuses_on_some_rank(
    serve, make_updater, monkeypatch, tmp_path, is_known, other_stage
):
    looked_up = []

    def stand_in_for_from_megatron(chunks, config, get, config_differences):
        assert (chunks, config) == (["chunk"], str(tmp_path))
        if not is_known:
            raise wc.ModelError("unknown")

        def get_shards():
            looked_up.append(True)
            return [wc.Shard.whole(name, get("local name", it)) for name, it in LIVE.items()]

        return wc.Trainer(get_shards=get_shards)

    beside_a_stage(monkeypatch, None, other_stage)
    monkeypatch.setattr(wc, "from_megatron", stand_in_for_from_megatron)
    server = serve("slime")
    updater = make_updater(checkpoint(2), offload_train=False, colocate=False)
    connect(updater, server.url)
    updater.update_weights()
    updater.disconnect_rollout_engines()
    assert server.holds(2)
    assert bool(looked_up) == (is_known and not other_stage)


def test_it_refuses_servers_whose_config_differs(serve, make_updater):
    updater = make_updater(checkpoint(1), {"rope_theta": 5e5}, offload_train=True)
    with pytest.raises(wc.Error, match="rope_theta"):
        connect(updater, serve("slime").url)


@pytest.mark.parametrize("offload_train", [False, True])
def test_a_model_that_differs_from_its_config_ends_the_job_on_every_rank(
    make_updater, monkeypatch, offload_train
):
    def stand_in_for_check_megatron(*_, **__):
        raise wc.ModelError("rotary_base")

    beside_a_stage(monkeypatch, "moe_router_topk")
    with pytest.raises(wc.ModelError, match="moe_router_topk"):
        make_updater(checkpoint(1), offload_train=offload_train)
    monkeypatch.setattr(wc, "check_megatron", stand_in_for_check_megatron)
    with pytest.raises(wc.ModelError, match="rotary_base"):
        make_updater(checkpoint(1), offload_train=offload_train)
