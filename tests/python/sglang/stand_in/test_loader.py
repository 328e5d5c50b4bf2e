"""The receiver inside each worker, against the stand-in."""

import json
from types import SimpleNamespace

import pytest
import torch
from jobs import LOADER, Job, engine
from stand_in_model import CONFIG, checkpoint

import weightcast as wc
from weightcast._engines.sglang._experts import share_of_experts
from weightcast.sglang import receive

EXPERTS = "model.layers.1.mlp.experts"
MODEL_BYTES = sum(tensor.nbytes for tensor in checkpoint(0).values())


@pytest.fixture
def serve(serve):
    return lambda *args, **kwargs: serve(*args, custom_weight_loader=[LOADER], **kwargs)


def addresses(server):
    return [it.data_ptr() for worker in server.workers for it in worker.model.state_dict().values()]


@pytest.mark.parametrize("blocked", [True, False])
def test_each_worker_takes_only_its_shard_into_the_same_storage_and_layout(serve, blocked):
    server = serve(tp=2, blocked=blocked)
    before = addresses(server)
    with Job([engine(server)]) as job:
        assert server.holds(0)
        for seed in (1, 2, 1):
            server.has_cache = True
            report = job.update(seed)
            assert server.holds(seed)
            assert (server.version, server.is_paused, server.has_cache) == (str(seed), False, False)
    assert report.bytes_received_max < 0.52 * MODEL_BYTES
    assert addresses(server) == before
    assert not any(worker.model.largest_load for worker in server.workers)


def test_an_unknown_family_goes_through_the_workers_own_loader(serve):
    server = serve(tp=2, config=CONFIG | {"model_type": "novel"})
    with Job([engine(server)]) as job:
        report = job.update(1)
    assert server.holds(1)
    assert report.bytes_received_max >= MODEL_BYTES


def test_min_engines_goes_on_without_a_server_that_has_gone(serve):
    sound, gone = serve(tp=2), serve()
    with Job([engine(sound), engine(gone)], timeout=4, min_engines=1) as job:
        job.update(1)
        gone.close()
        (dropped,) = job.update(2).dropped
        assert job.update(3).engines == 1
    assert (dropped.engine, gone.url in dropped.reason) == (1, True)
    assert (sound.holds(3), sound.is_paused) == (True, False)


def test_min_engines_is_refused_through_the_gateway(serve):
    inside, behind = serve(), serve()
    with pytest.raises(wc.EngineError, match=f"{behind.url}.*min_engines does not work"):
        Job([engine(inside), wc.SGLang([behind.url], admin_key="secret")], min_engines=1)
    assert "pause_generation" not in inside.log + behind.log


def test_a_list_goes_through_the_gateway_beside_workers_that_receive(serve):
    inside, behind = serve(tp=2), serve()
    with Job([engine(inside), wc.SGLang([behind.url], admin_key="secret")]) as job:
        job.update(1)
    assert inside.holds(1)
    assert behind.holds(1)
    assert "update_weights_from_tensor" not in behind.log


def test_a_failed_post_process_leaves_every_engine_paused_and_alive(serve):
    broken, other = serve(tp=2), serve()
    method = broken.workers[1].model.get_submodule(EXPERTS).quant_method
    with Job([engine(broken), engine(other)]) as job:
        method.failure = RuntimeError("no room to shuffle")
        with pytest.raises(wc.EngineError, match=f"{broken.url}.*no room to shuffle"):
            job.update(1)
        assert all(it.is_paused and it.version == "incomplete" for it in (broken, other))
        method.failure = None
        job.update(2)
    assert all(it.holds(2) and not it.is_paused for it in (broken, other))


def test_a_partial_update_leaves_other_layers_and_remakes_derived_weights(serve):
    server = serve(tp=2)
    model = server.workers[0].model
    with Job([engine(server)]) as job:
        job.update(1)
        before = model.runtime()
        job.update(2, ["model.layers.0.self_attn.kv_b_proj.weight"])
    changed = {name for name, tensor in model.runtime().items() if not tensor.equal(before[name])}
    assert changed == {f"model.layers.0.self_attn.{name}" for name in ("kv_b_proj.weight", "w_kc")}


def test_check_finds_a_changed_expert(serve):
    server = serve(tp=2)
    with Job([engine(server)]) as job:
        job.update(1)
        job.attachment.check()
        server.workers[1].model.get_submodule(EXPERTS).w2_weight.data[1, 0, 3, 5] += 1
        with pytest.raises(wc.MismatchError, match=EXPERTS):
            job.attachment.check()


def test_an_update_aborts_running_requests_and_does_not_wait_for_them(serve):
    server = serve()
    with Job([engine(server)]) as job:
        server.running = 3
        job.update(1)
    assert server.aborted == 3


def test_sleeping_weights_are_refused_and_a_sleeping_cache_is_not(serve):
    asleep, other = serve(), serve()
    with Job([engine(asleep), engine(other)]) as job:
        asleep.workers[0].offload_tags = {"weights", "kv_cache"}
        with pytest.raises(wc.EngineError, match=f"{asleep.url}.*asleep"):
            job.update(1)
        assert (asleep.is_paused, asleep.version) == (True, "incomplete")
        assert other.holds(0)
        assert (other.is_paused, other.version) == (False, "default")
        asleep.workers[0].offload_tags = {"kv_cache"}
        job.update(2, resume=False)
    assert asleep.holds(2)


def test_a_check_never_reads_sleeping_weights(serve):
    server = serve()
    with Job([engine(server)]) as job:
        job.update(1)
        server.workers[0].offload_tags = {"weights"}
        with pytest.raises(wc.EngineError, match=f"{server.url}.*asleep"):
            job.attachment.check()
        server.workers[0].offload_tags = set()
        job.attachment.check()


def test_another_model_is_refused_with_nothing_touched(serve):
    server = serve()
    weights = checkpoint(1) | {"model.norm.weight": torch.zeros(32, dtype=torch.bfloat16)}
    with pytest.raises(wc.Error, match=rf"{server.url}.*another model.*model\.norm\.weight"):
        Job([engine(server)], weights)
    assert server.holds(0)
    assert not server.is_paused


@pytest.mark.parametrize(
    "arguments",
    [{"dialect": "slime"}, {"speculative_algorithm": "EAGLE"}, {"enable_eplb": True}, {}],
)
def test_what_the_loader_cannot_serve_is_pointed_to_the_gateway(serve, arguments):
    server = serve(**arguments)
    if not arguments:
        server.workers[0].model.get_submodule(EXPERTS).quant_config = "fp8"
    with pytest.raises(wc.Error, match=r"SGLang\(\[url\]\)"):
        Job([engine(server)])


@pytest.mark.parametrize("pairs", [[], [("lm_head.weight", torch.zeros(1))], [("{}", None)]])
def test_the_loader_survives_a_call_that_is_not_an_order(serve, pairs, caplog):
    server = serve()
    receive(server.workers[0].model, pairs)
    assert "other than its own orders" in caplog.text
    assert server.holds(0)


@pytest.mark.parametrize(
    ("ep_rank", "tp_rank", "rows"), [(0, 0, slice(0, 192)), (1, 1, slice(192, 256))]
)
def test_experts_are_shared_out_and_padded_as_in_sglang(ep_rank, tp_rank, rows):
    layer = SimpleNamespace(
        num_local_experts=1,
        intermediate_size_per_partition=192,
        moe_ep_size=2,
        moe_ep_rank=ep_rank,
        moe_tp_size=2,
        moe_tp_rank=tp_rank,
        use_padded_loading=True,
        use_flashinfer_trtllm_moe=True,
        quant_method=None,
    )
    w13, w2 = (fill(layer, [f"{EXPERTS}.{name}"]) for name in ("w13_weight", "w2_weight"))
    gate, up, down = (matrix(f"{EXPERTS}.{ep_rank}", name) for name in ("gate", "up", "down"))
    zeros = gate.new_zeros(192 - len(gate[rows]), 64)
    assert w13[0].equal(torch.cat([up[rows], zeros, gate[rows], zeros]))
    assert w2[0].equal(torch.cat([down[:, rows], zeros.t()], dim=1))


def test_a_fused_shared_expert_follows_the_routed_ones():
    layer = SimpleNamespace(
        num_local_experts=3,
        intermediate_size_per_partition=128,
        moe_ep_size=1,
        moe_ep_rank=0,
        moe_tp_size=2,
        moe_tp_rank=1,
        use_padded_loading=False,
        use_flashinfer_trtllm_moe=False,
        quant_method=None,
    )
    shared = "model.layers.1.mlp.shared_experts"
    w13 = fill(layer, [f"{EXPERTS}.w13_weight", f"{shared}.gate_up_proj.weight"])
    for held, source in zip(w13, [f"{EXPERTS}.0", f"{EXPERTS}.1", shared], strict=True):
        assert held.equal(torch.cat([matrix(source, "gate")[128:], matrix(source, "up")[128:]]))


def matrix(expert, name):
    return checkpoint(1)[f"{expert}.{name}_proj.weight"]


def fill(layer, names):
    """What the layer would hold, with NaN wherever nothing is written."""
    uncut = wc.Model.parse(json.dumps(CONFIG)).rollout_tensors(wc.RolloutSizes(), 0)
    whole = {local.spec.name: local for local in uncut}
    local = share_of_experts(layer, [whole[name] for name in names])
    data = torch.full(local.spec.shape, torch.nan, dtype=local.spec.dtype)
    for box in local.padding:
        data[cut(box.offset, box.extent)] = 0
    for shard in wc.shards_of(local, data):
        shard.view.copy_(checkpoint(1)[shard.name][cut(shard.offset, shard.view.shape)])
    return data


def cut(offset, extent):
    return tuple(slice(at, at + length) for at, length in zip(offset, extent, strict=True))
