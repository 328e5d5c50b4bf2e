"""The receiver inside each worker, against the stand-in."""

import pytest
import torch
from jobs import LOADER, Job, engine
from stand_in_model import Model, checkpoint

import weightcast as wc
from weightcast.sglang import receive

EXPERTS = "model.layers.1.mlp.experts"
MODEL_BYTES = sum(tensor.nbytes for tensor in checkpoint(0).values())


@pytest.fixture
def serve(serve):
    return lambda *args, **kwargs: serve(*args, custom_weight_loader=[LOADER], **kwargs)


def addresses(server):
    return [it.data_ptr() for worker in server.workers for it in worker.model.state_dict().values()]


@pytest.mark.parametrize("dialect", ["slime", "bare"])
def test_workers_of_an_older_release_take_their_shards_into_the_same_storage(serve, dialect):
    server = serve(dialect, tp=2)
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


def test_sleeping_weights_are_refused_and_a_sleeping_cache_is_not(serve):
    asleep, other = serve(), serve()
    with Job([engine(asleep), engine(other)]) as job:
        asleep.workers[0].offload_tags = {"weights", "kv_cache"}
        with pytest.raises(wc.EngineError, match=f"{asleep.url}.*asleep"):
            job.update(1)
        assert "pause_generation" not in asleep.log + other.log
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
    with pytest.raises(wc.Error, match=rf"{server.url}.*at model\.norm\.weight.*trainer's model"):
        Job([engine(server)], weights)
    assert server.holds(0)
    assert not server.is_paused


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ({"enable_eplb": True}, r"SGLang\(\[url\]\)"),
        ({"load_format": "flash_rl"}, r"SGLang\(\[url\]\)"),
        ({"dcp_replicate_q_proj": True}, "without that flag"),
        ({"enable_dp_attention_local_control_broadcast": True}, "without that flag"),
        ({"pp_size": 2, "disaggregation_mode": "prefill"}, "--pp-size 1"),
    ],
)
def test_what_the_loader_cannot_serve_is_refused_with_a_remedy(serve, arguments, remedy):
    with pytest.raises(wc.Error, match=remedy):
        Job([engine(serve(**arguments))])


def test_a_repacked_model_that_cannot_be_constructed_again_is_refused(serve):
    server = serve()
    server.workers[0].tp_worker.model_runner.model_config.construct = lambda: 1 / 0
    with pytest.raises(wc.Error, match=r"constructed again.*by zero.*SGLang\(\[url\]\)"):
        Job([engine(server)])
    assert server.holds(0)


def test_a_module_that_sglang_marks_is_never_written_without_its_loader(serve, caplog):
    server = serve(blocked=False)
    server.workers[0].model.get_submodule(EXPERTS)._direct_weight_update_error = "it has a copy"
    with caplog.at_level("INFO", "weightcast"), Job([engine(server)]) as job:
        job.update(1)
    assert f"Through their loader, because it has a copy: {EXPERTS}" in caplog.text
    assert server.holds(1)


def test_a_loader_that_demands_every_tensor_gets_them_in_one_call(serve, monkeypatch):
    load = Model.load_weights

    def load_all(model, weights):
        weights = dict(weights)
        assert weights.keys() == checkpoint(0).keys()
        load(model, weights.items())

    server = serve(tp=2)
    monkeypatch.setattr(Model, "load_weights", load_all)
    with Job([engine(server)]) as job:
        job.update(1)
    assert server.holds(1)


def test_a_routers_float32_copy_is_refreshed_in_its_storage(serve):
    server = serve("bare")
    router = server.workers[0].model.get_submodule("model.layers.0.mlp.gate")
    with torch.inference_mode():
        router.register_buffer("_weight_fp32", copy := router.weight.float(), persistent=False)
    with Job([engine(server)]) as job:
        job.update(1)
    assert copy.equal(checkpoint(1)["model.layers.0.mlp.gate.weight"].float())


def test_what_the_model_changes_after_loading_is_changed_once(serve, monkeypatch):
    """As LongCat scales its norms."""
    derive = Model.post_load_weights

    def scale(model):
        derive(model)
        model.model.norm.weight.data *= 2

    monkeypatch.setattr(Model, "post_load_weights", scale)
    server = serve()
    with Job([engine(server)]) as job:
        job.update(1)
        job.update(1, ["lm_head.weight"])
        job.attachment.check()
    assert server.holds(1)


def test_a_change_that_the_trial_of_the_model_did_not_show_fails_the_update(serve, monkeypatch):
    derive, is_trial = Model.post_load_weights, [True]

    def scale(model):
        derive(model)
        if not is_trial:
            model.model.norm.weight.data *= 2

    monkeypatch.setattr(Model, "post_load_weights", scale)
    with Job([engine(serve())]) as job:
        is_trial.clear()
        with pytest.raises(wc.Error, match=r"changes model\.norm in place"):
            job.attachment.update(1)


@pytest.mark.parametrize("pairs", [[], [("lm_head.weight", torch.zeros(1))], [("{}", None)]])
def test_the_loader_survives_a_call_that_is_not_an_order(serve, pairs, caplog):
    server = serve()
    receive(server.workers[0].model, pairs)
    assert "could not read its order" in caplog.text
    assert server.holds(0)
