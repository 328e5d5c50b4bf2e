"""`weightcast doctor URL...`, against the stand-in for SGLang."""

import threading

import pytest
from jobs import LOADER, Job, engine
from stand_in_model import CONFIG

KEY = "--admin-key=secret"
READS = {"model_info", "server_info", "set_internal_state"}


def test_a_stock_server_is_reported_as_that(doctor, sglang, folder):
    server = sglang()
    result = doctor(server.url, KEY, "--start-loader", "--checkpoint", folder(CONFIG))
    assert result.status == 0
    assert "stock SGLang" in result.found("warning")
    assert "workers" in result.found("skipped")
    assert "config matches" in result.found("ok")
    assert set(server.log) == READS

    other = folder(CONFIG | {"sliding_window": 4})
    assert "sliding_window" in doctor(server.url, KEY, "--checkpoint", other).found("failed")


def test_the_gateway_needs_the_servers_folder(doctor, sglang, folder):
    server = sglang(model_path="/absent/model")
    assert "--gateway-config" in doctor(server.url, KEY).found("failed")
    assert doctor(server.url, KEY, "--gateway-config", folder(CONFIG)).status == 0


@pytest.mark.parametrize("dialect", ["session", "bare"])
def test_the_loader_is_started_only_on_request(doctor, sglang, folder, dialect):
    server = sglang(dialect, tp=2, custom_weight_loader=[LOADER], model_path="/absent/model")
    words = [server.url, KEY, "--checkpoint", folder(CONFIG)]
    skipped = doctor(*words).found("skipped")
    assert "give --start-loader" in skipped
    assert "config is unknown" in skipped
    assert set(server.log) == READS

    for flags in (["--start-loader"], []):
        result = doctor(*words, *flags)
        assert (result.status, result.found("skipped")) == (0, "")
        assert "2 of 2 reached" in result.found("ok")
    assert (server.holds(0), server.version, server.is_paused) == (True, "default", False)
    with Job([engine(server)]) as job:
        job.update(1)
    assert server.holds(1)


def test_the_loader_is_not_started_during_an_update(doctor, sglang):
    server = sglang("bare", custom_weight_loader=[LOADER])
    server.version = "incomplete"
    result = doctor(server.url, KEY, "--start-loader")
    assert "under way or has failed" in result.found("warning")
    assert set(server.log) == READS


def test_a_timeout_while_the_loader_starts_tells_of_the_open_session(doctor, sglang):
    server, thaw = sglang(custom_weight_loader=[LOADER]), threading.Event()
    server.begin_weight_update = lambda **_: thaw.wait(60)
    try:
        failure = doctor(server.url, KEY, "--start-loader", "--timeout=2").found("failed")
    finally:
        thaw.set()
    assert "the loader was still starting" in failure
    assert "/end_weight_update" in failure


def test_a_lora_server_is_said_to_take_no_whole_model(doctor, sglang):
    result = doctor(sglang(custom_weight_loader=[LOADER], enable_lora=True).url, KEY)
    assert result.status == 0
    assert "give --start-loader" in result.found("skipped")
    assert "LoRA: it takes an adapter alone; for a whole model" in result.found("ok")


def test_a_job_keeps_its_server_and_no_request_is_waited_for(doctor, sglang):
    server = sglang(tp=2, custom_weight_loader=[LOADER])
    with Job([engine(server)]) as job:
        job.update(1)
        server.log.clear()
        assert "a live trainer" in doctor(server.url, KEY, "--start-loader").found("warning")
        assert set(server.log) == READS
        job.update(2, only=["model.norm.weight"])
    assert server.version == "2"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"api_key": "open"}, "set WEIGHTCAST_API_KEY"),
        ({"admin_api_key": "another"}, "set WEIGHTCAST_ADMIN_KEY"),
        ({"admin_api_key": None}, "has no --admin-api-key"),
        ({"enable_lmcache": True}, "--enable-lmcache"),
        ({"enable_eplb": True}, "--enable-eplb"),
        ({"dp_size": 2}, "--dp-size"),
        ({"enable_lora": True, "enable_dp_attention": True}, "an adapter cannot go alone"),
    ],
)
def test_keys_and_flags_that_attach_refuses_fail(doctor, sglang, flags, words):
    server = sglang(custom_weight_loader=[LOADER], **flags)
    assert words in doctor(server.url, KEY, "--start-loader").found("failed")
    assert set(server.log) <= READS
