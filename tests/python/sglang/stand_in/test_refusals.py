"""What is refused before any server is paused, against the stand-in."""

import socket
from types import SimpleNamespace

import pytest
from jobs import Job, engine, folder_with_config
from stand_in_model import checkpoint

import weightcast as wc
from weightcast._engines.sglang._checks import check_cumem, check_topology


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        ({"dialect": "bare"}, None, "flashinfer_trtllm_routed.*no route"),
        ({"dialect": "bare", "blocked": False, "quantization": "fp8"}, None, "quantised.*no route"),
        ({"quantization": "fp8"}, None, "quantised, but the trainer's are not"),
        ({}, {"quantization_config": {"quant_method": "fp8"}}, "but the trainer's are not"),
        ({}, {"num_hidden_layers": 3}, r"not the trainer's model.*layers.*has 2.*has 3"),
        ({}, {"hidden_size": 128}, "not the trainer's model"),
        ({"admin_api_key": None}, None, "403.*--admin-api-key"),
        ({"pp_size": 2}, None, "--pp-size 1"),
        ({"dp_size": 2}, None, "--dp-size"),
        ({"hicache_storage_backend": "file"}, None, "--hicache-storage-backend.*old weights"),
        ({"enable_lmcache": True}, None, "--enable-lmcache"),
        ({"device": "npu"}, None, "npu"),
    ],
)
def test_an_unfit_server_is_named_before_any_is_paused(serve, tmp_path, arguments, config, message):
    if config is not None:
        arguments = arguments | {"model_path": folder_with_config(tmp_path, **config)}
    fit, unfit = serve(), serve(**arguments)
    with pytest.raises(wc.Error, match=f"{unfit.url}(.|\n)*{message}"):
        Job([engine(fit), engine(unfit)])
    assert "pause_generation" not in fit.log + unfit.log


def test_a_named_config_is_held_against_the_server_and_the_trainer(serve, tmp_path):
    server = serve(blocked=False)
    with pytest.raises(wc.Error, match=r"type deepseek_v3.*type llama"):
        Job([engine(server, config=folder_with_config(tmp_path, model_type="llama"))])
    weights = checkpoint(0)
    del weights["lm_head.weight"]
    with pytest.raises(wc.Error, match=r"lm_head\.weight"):
        Job([engine(server, config=folder_with_config(tmp_path))], weights)
    with Job([engine(server, config=tmp_path, frozen=["lm_head.*"])], weights) as job:
        job.update(1)
    assert server.version == "1"


def test_an_unreachable_server_is_named(serve):
    there, gone = serve(), serve()
    gone.is_dead = True
    with pytest.raises(wc.EngineError, match=f"{gone.url}.*got no reply"):
        Job([engine(there, gone)])


def test_a_cumem_mismatch_is_refused_if_known_and_warned_of_if_likely(monkeypatch, caplog):
    def server(**arguments):
        return SimpleNamespace(name="there", arguments=arguments)

    monkeypatch.setenv("NCCL_CUMEM_ENABLE", "0")
    with pytest.raises(wc.EngineError, match="NCCL_CUMEM_ENABLE=1, but the trainer has 0"):
        check_cumem(server(enable_symm_mem=True))
    check_cumem(server())
    assert not caplog.text
    monkeypatch.delenv("NCCL_CUMEM_ENABLE")
    check_cumem(server())
    assert "NCCL_CUMEM_ENABLE is unset here" in caplog.text


@pytest.mark.parametrize(
    "arguments",
    [
        {"server": []},
        {"server": "localhost:30000"},
        {"server": ["http://127.0.0.1:1"] * 2},
        {"server": "http://127.0.0.1:1", "gateway_bytes": 0},
        {"server": "http://127.0.0.1:1", "frozen": "lm_head.weight"},
    ],
)
def test_bad_arguments_are_usage_errors(arguments):
    with pytest.raises(wc.UsageError):
        wc.SGLang(**arguments)


def test_a_server_on_another_host_is_not_sent_to_a_store_on_loopback(monkeypatch):
    def not_ours(*_):
        raise OSError("Cannot assign requested address")

    server = SimpleNamespace(url="http://127.0.0.1:1", arguments={})
    check_topology(server, "127.0.0.1")
    monkeypatch.setattr(socket.socket, "bind", not_ours)
    with pytest.raises(wc.EngineError, match=r"another host.*`address`"):
        check_topology(server, "127.0.0.1")
