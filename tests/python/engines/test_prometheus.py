"""Prometheus metrics, read back through prometheus_client's own exposition and parser."""

import dataclasses
import importlib
import sys
import weakref

import pytest
import ranks
import torch
from driving import OPTIONS, SPARING, Source, attach, await_reason, fail, on_two_ranks
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from stand_in import StandIn

import weightcast as wc
from weightcast import _monitor, prometheus


@pytest.fixture
def scrape(monkeypatch):
    """Gives a function from a name and some labels to the values, by those labels."""
    monkeypatch.setattr(_monitor, "listeners", [])
    monkeypatch.setattr(_monitor, "_watched", weakref.WeakValueDictionary())
    registry = CollectorRegistry()
    prometheus.enable(registry)
    prometheus.enable(registry)

    def scrape(name=None, *labels):
        text = generate_latest(registry).decode()
        if name is None:
            return text
        samples = [it for family in text_string_to_metric_families(text) for it in family.samples]
        chosen = [it for it in samples if it.name == f"weightcast_{name}"]
        values = {tuple(it.labels[key] for key in labels): it.value for it in chosen}
        assert len(values) == len(chosen)
        return values if labels else values[()]

    return scrape


def failures(scrape):
    return {key[0]: it for key, it in scrape("update_failures_total", "error").items() if it}


def test_a_job_counts_each_update_once_whatever_its_ranks(scrape):
    def work(engines, _):
        return engines.update(1), engines.update_async(2).result()

    reports, _ = on_two_ranks([StandIn(2), StandIn()], work)
    assert scrape("updates_total") == 2
    for name, values in {
        "update_duration_seconds_sum": [it.seconds for it in reports],
        "pause_duration_seconds_sum": [it.pause_seconds for it in reports],
        "transfer_duration_seconds_sum": [it.phases.transfer for it in reports],
        "busiest_rank_sent_bytes_total": [it.bytes_sent_max for it in reports],
        "busiest_rank_received_bytes_total": [it.bytes_received_max for it in reports],
    }.items():
        assert scrape(name) == pytest.approx(sum(values))
        assert scrape(name) > 0
    assert scrape("last_update_timestamp_seconds") > 0
    assert (failures(scrape), scrape("engine_up", "server")) == ({}, {})


def test_each_failure_is_counted_once_by_its_class(scrape):
    engine = StandIn()
    with attach(engine) as engines:
        engine.hooks["/pause"] = fail("busy")
        with pytest.raises(wc.EngineError):
            engines.update(1)
        with pytest.raises(wc.EngineError):
            engines.update_async(1).result()
        engine.hooks.clear()
        with pytest.raises(wc.UsageError):
            engines.update_async("one")
        engine.kill()
        await_reason(engines, 0, "restarted")
        with pytest.raises(wc.EngineError, match="is absent"):  # before the core's update begins
            engines.update(1)
    assert (failures(scrape), scrape("updates_total")) == ({"EngineError": 3, "UsageError": 1}, 0)


def test_a_failure_to_count_fails_no_update(scrape, monkeypatch, caplog):
    def refuse(*_):
        raise OSError("the disk is full")

    monkeypatch.setattr(prometheus.Counter, "inc", refuse)
    engine = StandIn()
    with attach(engine) as engines:
        assert [engines.update(1).version, engines.update_async(2).result().version] == [1, 2]
        engine.hooks["/pause"] = fail("busy")
        with pytest.raises(wc.EngineError, match="busy"):
            engines.update(3)
    assert sum("the disk is full" in it for it in caplog.messages) == 3


def test_the_series_follow_the_servers(scrape, url):
    sound, dying, late = StandIn(), StandIn(), StandIn()
    targets = [url(it) for it in (sound, dying, late)]
    a, b, c = ((f"vLLM at {it}",) for it in targets)
    with attach(*targets[:2], options=SPARING) as engines:
        assert scrape("engine_up", "server") == {a: 1, b: 1}
        assert scrape("engine_version", "server") == {}
        engines.update(1)
        assert scrape("engine_version", "server") == {a: 1, b: 1}
        dying.kill()
        engines.update(2)
        engines.add(wc.VLLM(targets[2]))
        assert scrape("engine_up", "server") == {a: 1, b: 0, c: 1}
        assert scrape("engine_version", "server") == {a: 2}
        engines.catch_up()
        engines.remove(wc.VLLM(targets[0]), wc.VLLM(targets[1]))
        assert scrape("engine_version", "server") == {c: 2}
        engines.update(3)
        assert targets[0] not in scrape()
        assert targets[1] not in scrape()
    assert (scrape("engine_drops_total"), scrape("updates_total")) == (1, 4)
    assert targets[2] not in scrape()


@pytest.mark.parametrize(("mode", "held"), [("in_place", {}), ("staged", {("0",): 1})])
def test_a_scrape_during_a_transfer_answers(scrape, mode, held):
    source, seen = Source(), []
    first, *others = source.trainer.shards

    def compute():
        seen.append(scrape("engine_version", "engine"))
        return first.view

    source.trainer.shards = [dataclasses.replace(first, compute=compute), *others]
    options = dataclasses.replace(OPTIONS, mode=mode)
    with wc.attach(source.trainer, [wc.VLLM(StandIn())], options=options) as engines:
        engines.update(1)
        engines.update(2)
    assert seen[-1] == held


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ('a "b" \\n \\ \n\r} 1\n# HELP 引擎', None),
        ("lone \udcff", "lone \\udcff"),
        (
            "mine at https://me:hun/ter@2@host:1/v1?key=hunter#x too",
            "mine at https://host:1/v1 too",
        ),
        ("https://host/v1?user=me@example.org&key=hunter", "https://..."),
        ("https://me:hun?ter@host", "https://..."),
    ],
)
def test_a_name_stays_text_and_shows_no_secret(scrape, name, label):
    with attach(StandIn()) as engines:
        engines._roster.listed[0].name = name
        assert scrape("engine_up", "server") == {(label or name,): 1}


def test_the_password_in_a_servers_url_is_left_out(scrape, url):
    target = url(StandIn())
    with attach(target.replace("://", "://me:hunter2@")) as engines:
        engines.update(1)
        assert scrape("engine_version", "server") == {(f"vLLM at {target}",): 1}
        assert "hunter2" not in scrape()


def test_two_attachments_with_like_names_have_series_of_their_own(scrape):
    with attach(StandIn()) as one:
        one.update(1)
        for version in (2, 3):
            with attach(StandIn()) as other:
                other.update(version)
                assert scrape("engine_version", "broadcaster") == {("0",): 1, ("1",): version}


def test_a_plain_broadcaster_is_labelled_by_engine(scrape):
    def role(kind, **fields):
        shard = wc.Shard.whole("w", torch.ones(4))
        if kind == "trainer":
            return wc.Trainer(shards=[shard])
        return wc.Rollout(parameters=[wc.Parameter.from_shards("w", [shard])], **fields)

    trainers, engines = [role("trainer"), role("trainer")], [[role("engine")], [role("engine")]]
    with (
        ranks.broadcasters(trainers, engines, SPARING) as (first, second, staying, leaving),
        staying.serve(),
        leaving.serve(),
    ):
        ranks.in_threads(lambda: first.update(5), lambda: second.update(5))
        assert scrape("engine_version", "engine", "server") == {("0", ""): 5, ("1", ""): 5}
        leaving.leave()
        pending = [it.update_async(6) for it in (first, second)]
        assert [it.result().engines for it in pending] == [1, 1]
        assert scrape("engine_version", "engine") == {("0",): 6}
    assert scrape("updates_total") == 2


def test_the_import_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    monkeypatch.delitem(sys.modules, "weightcast.prometheus")
    with pytest.raises(ImportError, match="pip install prometheus-client"):
        importlib.import_module("weightcast.prometheus")
