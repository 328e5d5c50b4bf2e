"""`weightcast push`, against the stand-in."""

import json

import pytest
import torch
from jobs import LOADER, folder_with_config
from stand_in_model import checkpoint

import weightcast as wc
from weightcast._push._command import main


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTCAST_ADMIN_KEY", "secret")
    unused = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    wc.write_safetensors(tmp_path / "model.safetensors", checkpoint(1) | unused)
    return folder_with_config(tmp_path)


def test_a_server_with_the_loader_stages_and_needs_its_key(serve, folder, capsys, monkeypatch):
    server = serve(tp=2, custom_weight_loader=[LOADER], api_key="open")
    assert main([folder, server.url]) == 1
    assert "set WEIGHTCAST_API_KEY" in capsys.readouterr().err

    monkeypatch.setenv("WEIGHTCAST_API_KEY", "open")
    assert main([folder, server.url, "--label=5", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mode"] == "staged"
    assert (server.holds(1), server.version, server.is_paused) == (True, "5", False)


def test_the_gateway_is_updated_in_place_unless_staging_is_demanded(serve, folder, capsys):
    server = serve()
    assert main([folder, server.url, "--mode=staged"]) == 1
    assert f"{server.url} cannot stage" in capsys.readouterr().err
    assert server.holds(0)

    assert main([folder, server.url, "--label=5"]) == 0
    assert "all servers pause for the whole transfer" in capsys.readouterr().err
    assert (server.holds(1), server.version, server.is_paused) == (True, "5", False)
