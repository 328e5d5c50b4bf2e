"""`weightcast doctor URL...`, against stand-ins for vLLM whose workers run the real Receiver."""

import json
import threading

import pytest
from driving import attach, serves
from ranks import free_port
from stand_in import RefusedError, StandIn, Toy

import weightcast as wc
from weightcast._doctor import _callback
from weightcast._engines import _description, _receiver

TOY = {"model_type": "toy"}
ORDER = "/init_weight_transfer_engine"
READS = {"/model_info", "/is_paused", "/version", "/v1/models", "/server_info", "/weight_info"}


def refuse(status, reason="refused"):
    def hook():
        raise RefusedError(status, reason)

    return hook


def with_config(**fields):
    engine = StandIn()
    engine.models[0].config = json.dumps(TOY | fields)
    return engine


@pytest.fixture
def short_wait(monkeypatch):
    monkeypatch.setattr(_callback, "_LONGEST_WAIT", 0.1)


def test_healthy_servers_pass_and_get_only_reads_and_one_order(doctor, url, folder):
    engines = [StandIn(2), StandIn(1)]
    result = doctor(*map(url, engines), "--checkpoint", folder(TOY))
    assert result.status == 0
    for words in ("vLLM 0.32.0", "toy, float32, not quantised, tp=2", "2 of 2", "config matches"):
        assert words in result.found("ok")
    assert "fleet: its config matches" in result.found("ok", 1)
    assert [it for it in engines[0].log if it not in READS | {"process"}] == [
        "/get_world_size",
        ORDER,
    ]


@pytest.mark.parametrize("mode", ["in_place", "staged"])
def test_a_job_keeps_its_server(doctor, url, folder, mode):
    address = url(engine := StandIn(2))
    with attach(address, options=wc.Options(mode=mode)) as engines:
        engines.update(1)
        result = doctor(address, "--checkpoint", folder({"model_type": "other"}))
        assert "a live trainer at 127.0.0.1:" in result.found("warning")
        assert "serves version 1" in result.found("ok")
        assert serves(engine, 1)
        engines.update(2)
        assert serves(engine, 2)
    assert not doctor(address).found("warning")


@pytest.mark.parametrize("mode", ["in_place", "staged"])
def test_an_update_that_is_under_way_goes_on(doctor, url, mode):
    address, results = url(engine := StandIn(2)), []
    with attach(address, options=wc.Options(mode=mode)) as engines:
        engine.hooks["/reset_prefix_cache"] = lambda: results.append(doctor(address))
        engines.update(1)
    assert serves(engine, 1)
    assert results[0].status == 0
    assert "an update is under way" in results[0].found("warning")


@pytest.mark.parametrize(("status", "verdict"), [(400, "ok"), (404, "warning")])
def test_a_lora_server_needs_the_route_that_loads_adapters(doctor, url, status, verdict):
    engine = StandIn()
    config = engine._config() | {"lora_config": {"max_loras": 1}}
    engine._config, engine.hooks["/v1/load_lora_adapter"] = lambda: config, refuse(status)
    result = doctor(url(engine))
    assert "LoRA: " in result.found(verdict)
    assert ("VLLM_ALLOW_RUNTIME_LORA_UPDATING" in result.found("warning")) == (status == 404)


def test_an_error_in_a_worker_is_not_blamed_on_the_network(doctor, url, folder):
    result = doctor(url(StandIn()), "--checkpoint", folder(TOY | {"architectures": 5}))
    assert "1 of 1 reached" in result.found("ok")
    assert result.found("failed").startswith("config: TypeError")


@pytest.mark.parametrize("config", [None, {"backend": "nccl"}])
def test_a_server_without_the_plug_in_gets_no_order(doctor, url, config):
    engine = StandIn()
    engine.transfer_config = config
    result = doctor(url(engine))
    assert result.status == 1
    assert "--weight-transfer-config" in result.found("failed")
    assert ORDER not in engine.log


def test_a_server_without_dev_mode_is_told_how_to_start(doctor, url):
    engine = StandIn()
    engine.hooks = dict.fromkeys(["/model_info", "/is_paused"], refuse(404))
    assert "VLLM_SERVER_DEV_MODE=1" in doctor(url(engine)).found("failed")


def test_a_wrong_key_fails_and_a_missing_one_warns(doctor, url):
    address = url(engine := StandIn())
    engine.hooks["/v1/models"] = refuse(401)
    assert "set WEIGHTCAST_API_KEY" in doctor(address).found("warning")
    assert "refuses this key" in doctor(address, "--api-key=wrong").found("failed")


@pytest.mark.parametrize(
    ("field", "status", "words"),
    [
        ("build", "failed", "install the same"),
        ("weightcast", "warning", "but this"),
        ("torch", "ok", ""),
    ],
)
def test_each_release_is_judged(doctor, url, monkeypatch, field, status, words):
    theirs = _description.own_releases() | {field: "0ther"}
    monkeypatch.setattr(_receiver, "own_releases", lambda: theirs)
    result = doctor(url(StandIn()))
    assert result.status == (status == "failed")
    assert "0ther" in result.found(status)
    assert words in result.found(status)


def test_a_weightcast_that_lacks_the_order_is_too_old(doctor, url):
    engine = StandIn()
    hand_out = engine.hand_out
    engine.hand_out = lambda order: hand_out(order.replace('"describe"', '"unknown"'))
    assert "too old" in doctor(url(engine)).found("failed")


def test_workers_that_cannot_reach_this_host_fail_with_advice(doctor, url, short_wait, monkeypatch):
    address = url(engine := StandIn(2))
    hand_out, closed = engine.hand_out, {"store": f"127.0.0.1:{free_port()}"}
    engine.hand_out = lambda order: hand_out(json.dumps(json.loads(order) | closed))
    failure = doctor(address).found("failed")
    assert "0 of 2 reached this host at 127.0.0.1:" in failure
    assert "--address and --port" in failure

    monkeypatch.setattr(_callback, "address_towards", lambda *_: "192.0.2.7")  # as for another host
    assert 'give attach() address="192.0.2.7"' in doctor(address).found("failed")


def test_the_workers_are_sent_the_address_and_port_that_were_given(doctor, url):
    port = free_port()
    result = doctor(url(StandIn()), "--address=127.0.0.2", f"--port={port}")
    assert f"1 of 1 reached this host at 127.0.0.2:{port}" in result.found("ok")


def test_a_worker_does_not_wait_for_its_connection(doctor, url, short_wait, monkeypatch):
    released = threading.Event()

    def connect(*_):
        released.wait(60)
        raise TimeoutError

    monkeypatch.setattr(_description, "SignedStore", connect)
    try:
        assert "0 of 1 reached" in doctor(url(StandIn()), "--timeout=30").found("failed")
    finally:
        released.set()


def test_settings_that_attach_refuses_fail(doctor, url):
    class Balanced(Toy):
        def check_settings(self):
            raise wc.ModelError("start it without --enable-eplb")

    failure = doctor(url(StandIn(2, Balanced))).found("failed")
    assert failure == "flags: start it without --enable-eplb"


def test_a_paused_or_sleeping_server_warns_and_stays_so(doctor, url):
    engine = StandIn()
    engine.is_paused = engine.is_asleep = True
    result = doctor(url(engine))
    assert (result.status, engine.is_paused) == (0, True)
    assert "is paused" in result.found("warning")
    assert "weights are asleep" in result.found("warning")


def test_another_config_fails_unless_its_field_is_named(doctor, url, folder):
    words = [url(with_config(rope_theta=10)), "--checkpoint", folder(TOY | {"rope_theta": 20})]
    assert "rope_theta (20 in the trainer, 10 in the engine)" in doctor(*words).found("failed")
    assert doctor(*words, "--config-differences=rope_theta").status == 0


def test_servers_that_disagree_are_named(doctor, url):
    first, quantised = url(with_config(rope_theta=10)), with_config(rope_theta=10)
    quantised.model_config["quantization"] = "fp8"
    result = doctor(first, url(with_config(rope_theta=20)), url(quantised))
    assert not result.found("failed", 0) + result.found("failed", 2)
    assert first in result.found("failed", 1)
    assert "rope_theta" in result.found("failed", 1)
    assert "quantised as fp8" in result.found("warning", 2)


def test_one_server_under_two_urls_fails(doctor, url):
    engine = StandIn()
    assert "list it once" in doctor(url(engine), url(engine)).found("failed", 1)


def test_dead_frozen_and_strange_servers_do_not_hold_up_the_others(doctor, url):
    frozen, strange, thaw = StandIn(), StandIn(), threading.Event()
    frozen.hooks[ORDER] = lambda: thaw.wait(60)
    strange.model_config = []
    dead = f"http://127.0.0.1:{free_port()}"
    try:
        result = doctor(url(frozen), dead, url(strange), url(StandIn()), "--timeout=3")
    finally:
        thaw.set()
    assert "vLLM 0.32.0" in result.found("ok", 0)
    assert "did not end within 3 s" in result.found("failed", 0)
    assert "see that the server is running" in result.found("failed", 1)
    assert "unknown form" in result.found("failed", 2)
    assert "plug-in" in result.found("ok", 3)
