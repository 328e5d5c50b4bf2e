"""`attach` and its updates, against a stand-in engine."""

import contextlib
import dataclasses
import functools
import itertools
import json
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from driving import OPTIONS, Source, attach, fail, on_two_ranks
from ranks import free_port, in_threads, succeed
from stand_in import StandIn, served, weights

import weightcast as wc
from weightcast._adapters._trainer import AdapterTrainer


def test_updates_reach_engines_by_url_and_by_callable(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"http://127.0.0.1:{free_port()}")  # which must not be used
    monkeypatch.setenv("NO_PROXY", "")
    one, other = StandIn(), StandIn(2)
    addresses = [it.data_ptr() for it in one.models[0].module.parameters()]
    with served(one) as url, attach(url, other, pause="keep") as engines:
        for version in (1, 2, 1):
            assert engines.update(version).version == version
            for engine in (one, other):
                assert engine.holds(weights(version))
                assert (engine.version, engine.mode) == (str(version), "keep")
                assert not engine.is_paused
            engines.check()
            engines.release()
    assert [it.data_ptr() for it in one.models[0].module.parameters()] == addresses
    with pytest.raises(wc.ClosedError):
        engines.update(3)


@pytest.mark.parametrize("call", ["release", "close"])
def test_the_trainer_and_the_workers_give_up_their_communicators_at_once(call, monkeypatch):
    """The barrier stands in for NCCL, whose destroy waits for the node's other ranks."""
    node, met = threading.Barrier(3), []
    original = getattr(wc.Broadcaster, call)

    def give_up(broadcaster):
        with contextlib.suppress(threading.BrokenBarrierError):
            met.append(node.wait(8))
        original(broadcaster)

    with attach(StandIn(2)) as engines, monkeypatch.context() as patch:
        engines.update(1)
        patch.setattr(wc.Broadcaster, call, give_up)
        getattr(engines, call)()
    assert len(met) == 3


def test_a_version_may_be_a_tensor_and_only_any_iterable():
    engine = StandIn()
    with attach(engine) as engines:
        engines.update(torch.tensor(3))
        assert engine.version == "3"
        engines.update(4, only=(name for name in ["norm"]))
    assert engine.holds(weights(3) | {"norm": weights(4)["norm"]})


def test_a_source_ready_that_would_never_run_fails_the_update():
    async def source_ready(_):
        pass

    engine = StandIn()
    trainer = dataclasses.replace(Source().trainer, source_ready=source_ready)
    with wc.attach(trainer, [wc.VLLM(engine)], options=OPTIONS) as engines:
        with pytest.raises(wc.HookError, match="coroutine"):
            engines.update(1)
        assert "/pause" not in engine.log


def test_an_adapters_gather_runs_once_and_before_the_pause():
    engine, plain = StandIn(), Source().trainer
    trainer = AdapterTrainer(shards=plain.shards, after_ready=lambda: engine.log.append("gather"))
    with wc.attach(trainer, [wc.VLLM(engine)], options=OPTIONS) as engines:
        engines.update(1)
    assert [it for it in engine.log if it in ("gather", "/pause")] == ["gather", "/pause"]


def test_one_server_cannot_be_two_engines():
    engine = StandIn()
    for targets in [engine, engine], ["http://127.0.0.1:1", "http://127.0.0.1:1/"]:
        with pytest.raises(wc.UsageError, match="none twice"):
            attach(*targets)


def test_no_engine_takes_a_step_before_all_have_ended_the_last():
    log = []
    quick, slow = StandIn(log=log), StandIn(log=log)
    steps = ["/pause", "process", "/reset_prefix_cache", "/update_weight_version", "/wake_up"]
    with attach(quick, slow) as engines:
        slow.hooks = dict.fromkeys(steps, lambda: (time.sleep(0.05), log.append("slow")))
        steps.insert(1, "/update_weight_version")  # to `incomplete`
        log.clear()
        engines.update(1)
    seen = [entry for entry in log if entry in [*steps, "slow"]]
    assert [sorted(seen[at : at + 3]) for at in range(0, len(seen), 3)] == [
        [step, step, "slow"] for step in steps
    ]


@pytest.mark.parametrize("step", ["process", "/finish_weight_update", "/reset_prefix_cache"])
def test_a_failure_after_writing_leaves_all_paused_until_an_update_heals(step):
    sound, faulty = StandIn(), StandIn(2)
    with served(faulty) as url, attach(sound, url) as engines:
        engines.update(1)
        faulty.hooks[step] = fail("out of memory")
        with pytest.raises(wc.EngineError, match=f"{url}.*out of memory"):
            engines.update(2)
        with pytest.raises(wc.EngineError, match="update again"):
            engines.resume()
        faulty.hooks = {"/pause": fail("busy")}  # touches nothing, but repairs nothing either
        with pytest.raises(wc.EngineError, match="busy"):
            engines.update(2)
        assert [(it.is_paused, it.version) for it in (sound, faulty)] == [(True, "incomplete")] * 2

        faulty.hooks.clear()
        engines.update(3)
        assert all(it.holds(weights(3)) and not it.is_paused for it in (sound, faulty))


@pytest.mark.parametrize("route", ["/pause", "/start_weight_update", "/update_weights"])
def test_a_refused_request_ends_the_update_at_once_and_leaves_engines_as_they_were(route):
    running, paused, faulty = StandIn(), StandIn(), StandIn()
    with served(faulty) as url, attach(running, paused, url) as engines:
        engines.update(1)
        paused.is_paused = True
        faulty.hooks[route] = fail("no room")
        with pytest.raises(wc.EngineError, match=f"{url}.*{route} answered 500.*no room"):
            engines.update(2)
        assert [it.is_paused for it in (running, paused, faulty)] == [False, True, False]
        assert all(it.holds(weights(1)) and it.version == "1" for it in (running, paused, faulty))

        faulty.hooks.clear()
        engines.update(3)
        assert all(it.holds(weights(3)) for it in (running, paused, faulty))


@pytest.mark.parametrize(
    ("upset", "reason"),
    [
        (lambda engine: setattr(engine, "is_asleep", True), "asleep; wake its `weights`"),
        (lambda engine: engine.restart(), "restarted"),
        (lambda engine: engine.hooks.update({"/is_paused": fail("dead")}), "500.*dead"),
    ],
)
def test_an_unfit_engine_is_named_before_any_is_paused(upset, reason):
    sound, unfit = StandIn(), StandIn()
    with served(unfit) as url, attach(sound, url) as engines:
        kept = unfit.receivers
        upset(unfit)
        with pytest.raises(wc.EngineError, match=f"{url}.*{reason}"):
            engines.update(1)
        assert "/pause" not in sound.log + unfit.log
    kept[0].close()


def test_a_generating_server_gets_the_requests_before_an_update_all_at_once():
    engine, step = StandIn(), threading.Barrier(3)
    routes = ["/is_paused", "/weight_info", "/init_weight_transfer_engine"]
    with served(engine) as url, attach(url) as engines:
        engine.hooks = dict.fromkeys(routes, lambda: step.wait(30))
        engine.hooks["/pause"] = engine.hooks.clear
        engines.update(1)
    assert engine.holds(weights(1))


def test_an_engine_that_hangs_is_named_at_the_timeout():
    engine, latch = StandIn(), threading.Event()
    with attach(engine, options=wc.Options(timeout=2)) as engines:
        engine.hooks["/is_paused"] = latch.wait
        with pytest.raises(wc.EngineError, match="StandIn did not get ready within 2 s"):
            engines.update(1)
        latch.set()


def test_an_engine_that_refuses_to_join_lets_the_others_go():
    sound, faulty = StandIn(2), StandIn()
    orders = iter([lambda: None, fail("no plug-in")])
    faulty.hooks["/init_weight_transfer_engine"] = lambda: next(orders, lambda: None)()
    with pytest.raises(wc.EngineError, match=r"failed to join.*no plug-in"):
        attach(sound, faulty)
    with attach(sound, faulty) as engines:
        engines.update(1)
    assert sound.holds(weights(1))


def test_resuming_can_be_left_to_the_caller():
    engine = StandIn()
    with attach(engine) as engines:
        engines.update(1, resume=False)
        assert (engine.is_paused, engine.version) == (True, "1")
        engines.resume()
        assert not engine.is_paused


@pytest.mark.parametrize("served_version", [None, 1])
def test_engines_resume_after_a_failure_between_the_pause_and_the_first_write(
    monkeypatch, served_version
):
    """That is when a handshake fails. Here the second worker's pause hook does."""
    mishaps, workers = [], itertools.count()

    def rollout(**fields):
        if next(workers) == 1:
            fields["pause"] = lambda: mishaps and mishaps.pop()()
        return wc.Rollout(**fields)

    monkeypatch.setattr("weightcast._engines._receiver.Rollout", rollout)
    servers = StandIn(), StandIn()
    with attach(*servers) as engines:
        if served_version:
            engines.update(served_version)
        mishaps.append(fail("no route to host"))
        with pytest.raises(wc.HookError, match="no route to host"):
            engines.update(2)
        assert [it.is_paused for it in servers] == [False, False]
        assert not served_version or all(it.holds(weights(1)) for it in servers)
        engines.update(3)
    assert all(it.holds(weights(3)) for it in servers)


def test_a_new_trainer_does_not_resume_what_an_earlier_one_tore():
    engine = StandIn()
    engine.hooks["process"] = fail("out of memory")
    with attach(engine) as old, pytest.raises(wc.EngineError, match="out of memory"):
        old.update(1)
    with attach(engine) as new, pytest.raises(wc.EngineError, match="update them before resuming"):
        new.resume()
    assert engine.is_paused


def test_an_engine_that_the_caller_woke_runs_on_after_a_refused_update():
    engine = StandIn()
    with attach(engine) as engines:
        engines.update(1, resume=False)
        engine.is_paused = False
        engine.hooks["/start_weight_update"] = fail("no room")
        with pytest.raises(wc.EngineError, match="no room"):
            engines.update(2)
    assert not engine.is_paused


def test_an_engine_that_restarts_in_an_update_is_not_taken_for_untouched():
    engine = StandIn()
    with attach(engine) as engines:
        kept = engine.receivers
        engine.hooks["/reset_prefix_cache"] = lambda: (engine.restart(), fail("gone")())
        with pytest.raises(wc.EngineError, match="gone"):
            engines.update(1)
    kept[0].close()
    assert engine.is_paused


def test_a_partial_update_needs_a_whole_version_to_build_on():
    engine = StandIn(2)
    with attach(engine) as engines:
        with pytest.raises(wc.EngineError, match="send a full update"):
            engines.update(1, only=["norm"])
        engines.update(1)
        engines.update(2, only=["gate", "up"])
        expected = weights(1) | {name: weights(2)[name] for name in ("gate", "up")}
        assert engine.holds(expected)

        with pytest.raises(wc.PlanError, match="gate_up"):  # half of a layer
            engines.update(3, only=["gate"])
        assert engine.holds(expected)
        assert not engine.is_paused

        for parameter in engine.models[1].module.parameters():  # as a deep sleep does
            parameter.zero_()
        with pytest.raises(wc.EngineError, match=r"worker 1.*send a full update"):
            engines.update(3, only=["norm"])


def test_check_finds_a_weight_that_changed_in_the_engine():
    engine = StandIn()
    with attach(engine) as engines:
        engines.update(1)
        engine.models[0].module.gate_up.weight[0, 0] += 1
        with pytest.raises(wc.MismatchError, match="gate_up"):
            engines.check()


def test_a_new_trainer_takes_over_in_the_middle_of_a_session():
    engine = StandIn(2)
    with attach(engine) as old:
        old.update(1)
        engine.is_paused = engine.is_in_session = True
        with attach(engine) as new:
            with pytest.raises(wc.EngineError, match="another trainer"):
                old.update(2)
            old.close()
            new.update(3)
    assert engine.holds(weights(3))
    assert not engine.is_paused


def test_every_trainer_rank_gets_the_same_result_or_error():
    engine, port = StandIn(2), free_port()

    def failure_of(call):
        with pytest.raises(wc.EngineError) as caught:
            call()
        return str(caught.value)

    def train(rank, target):
        trainer = Source([("embed", "gate"), ("up", "norm")][rank]).trainer
        settings = {"options": OPTIONS, "rank": rank, "size": 2, "port": port}
        with wc.attach(trainer, [wc.VLLM(target)], **settings) as engines:
            outcomes = [engines.update(1)]
            for step in ("/pause", "process", "/reset_encoder_cache"):
                if rank == 0:
                    engine.hooks = {step: fail(step)}
                outcomes.append(failure_of(lambda: engines.update(2)))
            if rank == 0:
                engine.hooks = {}
            return [*outcomes, engines.update(3)]

    first, second = in_threads(*(functools.partial(train, rank, engine) for rank in (0, 1)))
    assert first == second
    assert engine.holds(weights(3))

    nobody, port = f"http://127.0.0.1:{free_port()}", free_port()
    attempts = [functools.partial(train, rank, nobody) for rank in (0, 1)]
    first, second = in_threads(*(functools.partial(failure_of, it) for it in attempts))
    assert first == second
    assert f"vLLM at {nobody} failed to get ready: /is_paused got no reply" in first


def test_every_rank_may_resume_after_a_failure_that_wrote_nothing():
    engine = StandIn()

    def work(engines, rank):
        engines.update(1, resume=False)
        if rank == 0:
            engine.hooks["/pause"] = fail("busy")
        with pytest.raises(wc.EngineError, match="busy"):
            engines.update(2)
        engines.resume()

    on_two_ranks([engine], work)
    assert (engine.holds(weights(1)), engine.is_paused) == (True, False)


@pytest.mark.parametrize("resume", [True, False])
def test_the_report_counts_all_the_time_that_a_server_refuses_work(resume):
    quick, slow, delay = StandIn(), StandIn(), 0.1
    routes = ["/is_paused", "/pause", "/start_weight_update", "/reset_prefix_cache", "/wake_up"]

    def work(engines, rank):
        if rank == 0:
            slow.hooks = dict.fromkeys(routes, lambda: time.sleep(delay))
        began = time.perf_counter()
        return engines.update(1, resume=resume), time.perf_counter() - began

    (report, whole_call), (other, _) = on_two_ranks([quick, slow], work)
    phases = report.phases
    assert report == other
    assert min(phases.prepare / 2, phases.drain, phases.transfer) >= delay
    assert phases.resume >= delay * resume
    assert (3 + resume) * delay <= report.pause_seconds <= report.seconds - delay
    assert report.seconds == pytest.approx(sum(dataclasses.astuple(phases)))
    assert report.seconds <= whole_call


def test_staged_mode_is_refused_before_any_request_if_a_server_cannot_stage():
    server = wc.VLLM(engine := StandIn())
    server.can_stage = False
    with pytest.raises(wc.UsageError, match="cannot stage"):
        wc.attach(Source().trainer, [server], options=wc.Options(mode="staged"))
    assert not [entry for entry in engine.log if entry.startswith("/")]


RANK = """
import sys, torch.distributed as dist
from driving import Source, wc
url, store, rank = sys.argv[1:]
dist.init_process_group("gloo", init_method=f"file://{store}", rank=int(rank), world_size=2)
source = Source([("embed", "gate"), ("up", "norm")][int(rank)])
with wc.attach(source.trainer, [wc.VLLM(url)]) as engines:
    engines.update(7)
dist.destroy_process_group()
"""


def test_trainer_ranks_find_the_store_through_torch_distributed(tmp_path):
    engine = StandIn()
    script = f"import sys; sys.path.append({json.dumps(str(Path(__file__).parent))})\n{RANK}"
    with served(engine) as url:
        command = [sys.executable, "-c", script, url, tmp_path / "store"]
        in_threads(*(functools.partial(succeed, [*command, rank]) for rank in (0, 1)))
    assert engine.holds(weights(7))


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        *(
            (functools.partial(wc.VLLM, url), "neither a URL")
            for url in ["host:8000", "http://h:80o0", "http://h:65536", "http://h\r", "http://h..i"]
        ),
        (lambda: wc.VLLM(StandIn(), frozen="norm"), "list of names"),
        (lambda: wc.attach(Source().trainer, ["http://127.0.0.1:1"]), "must be a list such as"),
        (attach, "at least one engine"),
        (lambda: attach(StandIn(), pause="stop"), "choose 'abort'"),
        (lambda: attach(StandIn(), options=wc.Options(min_engines=2)), "from 1 to 1"),
        (lambda: attach(StandIn(), rank=1), "give both"),
        (lambda: attach(StandIn(), rank=1, size=2), "cannot find rank 0"),
    ],
)
def test_wrong_arguments_are_refused(call, reason):
    with pytest.raises(wc.UsageError, match=reason):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda: wc.VLLM("htp://me:secret@127.0.0.1:1"),
        lambda: wc.VLLM("http://me:secret@[::1:1"),
        lambda: wc.VLLM("http://127.0.0.1:1", headers={"Authorization": "Bearer secret\n"}),
        lambda: wc.SGLang("http://127.0.0.1:1", admin_key="secret\n"),
    ],
)
def test_a_malformed_secret_is_refused_and_not_quoted(call):
    with pytest.raises(wc.UsageError) as caught:
        call()
    assert "secret" not in str(caught.value)


def test_a_wrong_request_pauses_nobody():
    engine = StandIn()
    with attach(engine) as engines:
        for version, only in [("1", None), (1, "norm"), (2**63, None)]:
            with pytest.raises(wc.UsageError):
                engines.update(version, only=only)
    assert "/pause" not in engine.log
