"""Staged updates, and engines that leave or are dropped."""

import dataclasses
import json
import threading

import pytest
import ranks
import sample
import torch

import weightcast as wc

STAGED = wc.Options(mode="staged")


class Doubled(wc.Layout):
    def __init__(self, before=lambda: None, stageable=True):
        self._before, self._stageable = before, stageable

    def stageable(self):
        return self._stageable

    def post_process(self, parameter, canonical):
        self._before()
        parameter.runtime[0].copy_(2 * canonical[0])


def laid_out(held, layout):
    parameters = [
        wc.Parameter(it.name, it.canonical, it.runtime, layout) for it in sample.parameters(held)
    ]
    return wc.Rollout(parameters=parameters, initial_version=0)


def test_a_staged_engine_serves_the_old_version_until_the_commit():
    held, seen, failures = sample.weights(1), [], [ValueError("once")]

    def generate():
        with engine.gate.enter(timeout=0) as version:
            seen.append((version, sample.equal(held, sample.weights(1))))
        if len(seen) == 2:
            raise failures.pop()

    with sample.served(sample.trainer(), laid_out(held, Doubled(generate)), STAGED) as pair:
        source, engine = pair
        with pytest.raises(wc.HookError, match="once"):
            source.update(1)
        source.update(2)
    assert (seen, engine.gate.version) == ([(0, True)] * 4, 2)
    assert sample.equal(held, {name: 2 * it for name, it in sample.weights().items()})


def test_a_layout_that_cannot_be_staged_runs_in_the_pause():
    calls = []
    layout = Doubled(lambda: calls.append("layout"), stageable=False)
    assert (wc.fp8_layout().stageable(), wc.transposed_layout(layout).stageable()) == (True, False)
    held = {name: torch.zeros_like(it) for name, it in sample.weights().items()}
    rollout = dataclasses.replace(laid_out(held, layout), pause=lambda: calls.append("pause"))
    with sample.served(sample.trainer(), rollout, STAGED) as (source, _):
        source.update(1)
    assert calls == ["pause", *["layout"] * len(held)]
    assert sample.equal(held, {name: 2 * it for name, it in sample.weights().items()})


def test_the_report_and_the_trace_tell_where_the_time_went(tmp_path):
    rollout = sample.rollout(invalidate_caches=lambda: threading.Event().wait(0.5))
    options = wc.Options(trace=tmp_path / "trace.json", checksums=False)
    with sample.served(sample.trainer(), rollout, options) as (source, _):
        report = source.update(1)
    phases = report.phases
    total = phases.prepare + phases.drain + phases.transfer + phases.resume
    assert total == pytest.approx(report.seconds, rel=1e-3)
    assert min(phases.transfer, report.slowest_seconds) >= 0.5
    assert (report.slowest_rank, report.engines, report.dropped, report.joined) == (1, 1, [], [])
    events = json.loads(options.trace.read_text())["traceEvents"]
    assert "update 1" in [event["name"] for event in events]


def test_an_engine_may_leave_while_it_serves():
    with ranks.broadcasters([sample.trainer()], [[sample.rollout()], [sample.rollout()]]) as made:
        source, staying, leaving = made
        staying.serve()
        service = leaving.serve()
        source.update(1)
        leaving.leave()
        service.join(ranks.DEADLINE)
        with pytest.raises(wc.ClosedError), leaving.gate.enter():
            pass
        report = source.update(2)
        assert (report.engines, [(it.engine, it.ranks) for it in report.dropped]) == (1, [(1, [2])])
    with pytest.raises(wc.ClosedError, match="in place of close"):
        staying.leave()


def test_a_stuck_engine_is_dropped_and_hears_of_it():
    latch, errors = threading.Event(), []
    engines = [[sample.rollout()], [sample.rollout(pause=latch.wait)]]
    options = wc.Options(min_engines=1, timeout=3)
    with ranks.broadcasters([sample.trainer()], engines, options) as (source, sound, stuck):
        sound.serve()
        service = stuck.serve(on_error=errors.append)
        try:
            (dropped,) = source.update(1).dropped
        finally:
            latch.set()
        service.join(ranks.DEADLINE)
        assert (dropped.engine, "rank 2" in dropped.reason, sound.gate.version) == (1, True, 1)
        assert [type(error) for error in errors] == [wc.DroppedError]


def test_a_tensors_name_stays_text_in_the_error_and_the_trace(tmp_path):
    name = 'w"}], {}%s\\ \x1b[2J\né'
    layout = Doubled(sample.raising(ValueError("no")))
    options = wc.Options(trace=tmp_path / "trace.json")
    roles = sample.trainer({name: torch.ones(2)}), laid_out({name: torch.ones(2)}, layout)
    with sample.served(*roles, options) as (source, _), pytest.raises(wc.HookError) as caught:
        source.update(1)
    assert name in str(caught.value)
    events = json.loads(options.trace.read_text(encoding="utf-8"))["traceEvents"]
    assert any(name in event.get("args", {}).get("fault", "") for event in events)


def test_a_service_that_ends_on_a_foreign_exception_closes_the_gate_and_says_so():
    errors = []
    rollout = sample.rollout(target_ready=sample.raising(SystemExit(3)))
    with sample.pair(sample.trainer(), rollout) as (source, engine):
        service = engine.serve(on_error=errors.append)
        with pytest.raises(wc.HookError):
            source.update(1)
        with pytest.raises(wc.ClosedError), engine.gate.enter(ranks.DEADLINE):
            pass
        with pytest.raises(SystemExit):
            service.join()
    assert [type(it) for it in errors] == [wc.ClosedError]
