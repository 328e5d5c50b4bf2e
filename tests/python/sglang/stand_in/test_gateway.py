"""Unmodified servers behind the gateway, against the stand-in."""

import threading
from itertools import chain

import pytest
import torch
from jobs import LOADER, Job, engine
from stand_in import RefusedError
from stand_in_model import CONFIG, checkpoint

import weightcast as wc
from weightcast._engines.sglang import _gateway
from weightcast._engines.sglang._buckets import groups_of

LOAD = "update_weights_from_distributed"


def fail_at(server, route, call, error):
    def before():
        if server.log.count(route) == call:
            raise error

    server.before[route] = before


def experts(server):
    return server.workers[-1].model.get_submodule("model.layers.1.mlp.experts")


@pytest.mark.parametrize("dialect", ["session", "slime"])
def test_a_bf16_update_leaves_experts_in_the_flashinfer_layout(serve, dialect):
    server = serve(dialect, tp=2)
    address = experts(server).w13_weight.data_ptr()
    with Job([engine(server, gateway_bytes=100_000)]) as job:
        for seed in (1, 2, 1):
            server.has_cache = True
            job.update(seed)
            assert server.holds(seed)
            assert (server.version, server.is_paused, server.has_cache) == (str(seed), False, False)
    assert experts(server).w13_weight.shape == (2, 1, 256, 64)
    assert experts(server).w13_weight.data_ptr() == address
    assert not any(worker.groups for worker in server.workers)


def test_one_gateway_serves_servers_of_every_dialect_and_size(serve):
    servers = [serve("session", tp=2), serve("slime"), serve("bare", tp=4, blocked=False)]
    with Job([engine(*servers, gateway_bytes=100_000)]) as job:
        job.update(1)
    assert all(server.holds(1) for server in servers)
    assert all(50_000 < it.workers[0].model.largest_load <= 100_000 for it in servers)


@pytest.mark.parametrize("gateway_bytes", [1, 2000, 1 << 20])
def test_fused_halves_arrive_in_one_call_at_any_bucket_size(serve, gateway_bytes):
    server = serve("slime")
    with Job([engine(server, gateway_bytes=gateway_bytes)]) as job:
        job.update(1)
    assert server.holds(1)


def test_a_weight_stays_with_its_scales_and_its_partners():
    groups = [
        ["a.q_a_proj.weight", "a.kv_a_proj_with_mqa.weight", "a.q_a_proj.weight_scale_inv"],
        ["a.o_proj.weight_packed", "a.o_proj.weight_scale", "a.o_proj.weight_shape"],
        ["a.indexer.wk.weight", "a.indexer.weights_proj.weight"],
        ["a.attn.wq_a.weight", "a.attn.wkv.weight"],
        ["a.attn.compressor.wkv.weight", "a.attn.compressor.wgate.weight"],
    ]
    offered = [wc.TensorSpec(name, torch.uint8, (4, 4)) for name in sorted(chain(*groups))]
    found = [sorted(spec.name for spec in group) for group in groups_of(offered)]
    assert sorted(found) == sorted(map(sorted, groups))


def test_odd_sizes_and_dtypes_stay_aligned_in_a_bucket(serve):
    dtypes = {"a": torch.float8_e4m3fn, "b": torch.int64, "c": torch.int16, "d": torch.float32}
    weights = {name: torch.arange(3).to(dtype) for name, dtype in dtypes.items()}
    weights["scalar"] = torch.tensor(7.0)
    server, loaded = serve(config=CONFIG | {"model_type": "novel"}, listed=weights), {}
    server.workers[0].model.load_weights = loaded.update
    with Job([engine(server)], weights) as job:
        job.update(1)
    assert {name: (it.dtype, it.tolist()) for name, it in loaded.items()} == {
        name: (it.dtype, it.tolist()) for name, it in weights.items()
    }


@pytest.mark.parametrize("dialect", ["session", "slime"])
def test_a_failed_post_process_leaves_every_engine_paused(serve, dialect):
    beside, broken, apart = serve(), serve(dialect, tp=2), serve("slime")
    with Job([engine(beside, broken), engine(apart)]) as job:
        job.update(1)
        experts(broken).quant_method.failure = RuntimeError("no room to shuffle")
        # SGLang 1.0.1 does not catch this, and dies.
        reason = "no room to shuffle" if dialect == "slime" else "got no reply"
        with pytest.raises(wc.EngineError, match=f"{broken.url}.*{reason}"):
            job.update(2)
        with pytest.raises(wc.EngineError, match="update again"):
            job.attachment.resume()
    for server in (beside, broken, apart):
        assert (server.is_paused, server.version) == (True, "incomplete")


def test_no_engine_resumes_before_the_slowest_has_post_processed(serve):
    quick, slow = serve(), serve()
    ended, resumed = threading.Event(), threading.Event()
    quick.before = {"end_weight_update": ended.set, "continue_generation": resumed.set}
    seen = []
    slow.before["end_weight_update"] = lambda: seen.extend([ended.wait(60), resumed.wait(0.3)])
    with Job([engine(quick), engine(slow)]) as job:
        job.update(1)
    assert seen == [True, False]
    assert resumed.is_set()


@pytest.mark.parametrize("dialect", ["session", "slime"])
def test_a_refused_bucket_strands_nobody_and_the_next_update_heals(serve, dialect):
    refusing, other = serve(dialect, tp=2), serve(dialect, tp=2)
    fail_at(refusing, LOAD, 2, RefusedError("out of memory"))
    # Were anybody to wait for a deadline, the test's own would come first.
    with Job([engine(refusing, other, gateway_bytes=100_000)], timeout=3600) as job:
        with pytest.raises(wc.EngineError, match=f"{refusing.url}.*400.*out of memory"):
            job.update(1)
        assert refusing.is_paused
        assert other.is_paused
        job.update(2)
    assert all(server.holds(2) and not server.is_paused for server in (refusing, other))


def test_a_server_that_dies_in_mid_transfer_is_named(serve):
    server = serve()
    fail_at(server, LOAD, 2, MemoryError())
    job = Job([engine(server, gateway_bytes=100_000)], timeout=3600)
    with job, pytest.raises(wc.EngineError, match=f"{server.url}.*got no reply"):
        job.update(1)


def test_a_server_resumes_after_a_failure_between_the_pause_and_the_first_write(serve, monkeypatch):
    """That is when a handshake fails."""

    def fail():
        raise OSError("no route to host")

    monkeypatch.setattr(_gateway, "Rollout", lambda **fields: wc.Rollout(**fields, pause=fail))
    server = serve()
    with Job([engine(server)]) as job, pytest.raises(wc.HookError, match="no route to host"):
        job.update(1)
    assert server.holds(0)
    assert not server.is_paused


def test_a_new_trainer_resumes_a_torn_server_only_once_it_is_whole(serve):
    server = serve()
    fail_at(server, LOAD, 2, RefusedError("out of memory"))
    with Job([engine(server, gateway_bytes=100_000)]) as job, pytest.raises(wc.EngineError):
        job.update(1)
    with Job([engine(server)]) as job:
        with pytest.raises(wc.EngineError, match="before resuming"):
            job.attachment.resume()
        fail_at(server, "pause_generation", 2, RefusedError("busy"))
        with pytest.raises(wc.EngineError, match="busy"):
            job.update(2)
        assert (server.is_paused, server.version) == (True, "incomplete")
        server.before.clear()
        job.update(3)
    assert server.holds(3)
    assert not server.is_paused


def test_a_harmless_failure_after_a_torn_update_does_not_bring_the_old_label_back(serve):
    server = serve()
    fail_at(server, LOAD, 2, RefusedError("out of memory"))
    fail_at(server, "pause_generation", 2, RefusedError("busy"))
    with Job([engine(server, gateway_bytes=100_000)]) as job:
        for reason in ("out of memory", "busy"):
            with pytest.raises(wc.EngineError, match=reason):
                job.update(1)
            assert (server.is_paused, server.version) == (True, "incomplete")


def test_a_gateway_that_has_sent_nothing_yet_does_not_vouch_for_a_silent_engine(serve):
    behind, torn = serve(), serve(custom_weight_loader=[LOADER])

    def fall_silent(_):
        fail_at(torn, "set_internal_state", torn.log.count("set_internal_state") + 1, refusal)
        raise refusal

    refusal = RefusedError("no room")
    experts(torn).quant_method.process_weights_after_loading = fall_silent
    with Job([gateway := engine(behind), engine(torn)]) as job:
        # As if the update ended before its bucket.
        gateway._members._buckets.flush = lambda: None
        with pytest.raises(wc.EngineError, match="no room"):
            job.update(1)
        with pytest.raises(wc.EngineError, match="update again"):
            job.attachment.resume()
    assert LOAD not in behind.log
    assert behind.is_paused
    assert torn.is_paused


def test_a_server_that_refuses_its_group_costs_the_trainer_no_stack_trace(serve, capfd):
    server = serve()
    with Job([engine(server)]) as job:
        job.attachment.release()
        fail_at(server, "init_weights_update_group", 2, RefusedError("no room"))
        with pytest.raises(wc.EngineError, match="no room"):
            job.update(1)
        job.update(2)
    assert "frame #" not in capfd.readouterr().err


@pytest.mark.parametrize("loss", ["restart", "memory saver", None])
def test_untrained_tensors_are_omitted_unless_the_server_may_have_lost_them(serve, loss):
    server = serve(blocked=False, enable_memory_saver=loss == "memory saver")
    weights = checkpoint(1)
    shards = [wc.Shard.whole(*it) for it in weights.items()]
    trainer = wc.Trainer(shards=shards, untrained=["model.layers.*"])
    with Job([engine(server)], trainer=trainer) as job:
        whole = job.attachment.update(1).bytes_sent_max
        job.attachment.release()
        if loss == "restart":
            server.restart()
        assert (job.attachment.update(2).bytes_sent_max == whole) == bool(loss)
    assert server.holds(1)


def test_an_update_that_wrote_nothing_is_backed_out(serve):
    server = serve(blocked=False)
    with Job([engine(server)]) as job:
        job.update(1)
        with pytest.raises(wc.Error, match=r"q_a_proj|kv_a_proj"):
            job.update(2, ["*.q_a_proj.weight"])
        assert server.holds(1)
        assert (server.is_paused, server.version) == (False, "1")


def test_a_partial_update_needs_weights_in_the_checkpoints_form(serve):
    plain, blocked = serve(blocked=False), serve()
    with Job([engine(plain)]) as job:
        job.update(1)
        job.update(2, ["model.norm.weight"])
        model = plain.workers[0].model
        assert model.model.norm.weight.equal(checkpoint(2)["model.norm.weight"])
        assert model.lm_head.weight[:100].equal(checkpoint(1)["lm_head.weight"])
    with Job([engine(blocked)]) as job:
        job.update(1)
        with pytest.raises(wc.EngineError, match=r"flashinfer_trtllm_routed.*send them all"):
            job.update(2, ["model.norm.weight"])
        assert blocked.log.count("pause_generation") == 1


def test_a_server_that_cannot_flush_keeps_its_weights_and_resumes(serve):
    server = serve("slime")
    with Job([engine(server)], pause="keep", timeout=4) as job:
        server.running = 1
        with pytest.raises(wc.EngineError, match="Flush cache failed"):
            job.update(1)
    assert server.holds(0)
    assert (server.is_paused, server.running) == (False, 1)


def test_the_caller_may_resume_and_buffers_may_be_released(serve):
    server = serve()
    with Job([engine(server)]) as job:
        job.update(1, resume=False)
        fail_at(server, "pause_generation", 2, RefusedError("busy"))
        with pytest.raises(wc.EngineError, match="busy"):
            job.update(1)
        assert server.is_paused
        job.attachment.resume()
        assert not server.is_paused
        job.attachment.check()
        job.attachment.release()
        assert not server.workers[0].groups
        job.update(2)
    assert server.holds(2)


@pytest.mark.parametrize("dialect", ["session", "slime", "bare"])
def test_a_callable_stands_for_a_url(serve, dialect):
    server = serve(dialect, blocked=dialect != "bare")
    with Job([wc.SGLang(server.as_callable())]) as job:
        job.update(1)
    assert server.holds(1)


def test_each_route_gets_the_key_that_it_wants(serve):
    server = serve(api_key="open")
    with Job([engine(server, api_key="open")]) as job:
        job.update(1)
    assert server.holds(1)
