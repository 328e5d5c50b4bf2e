"""Megatron models under the real Megatron-Bridge, against its own export and a real vLLM."""

import bridge_models
import pytest
import torch.distributed as dist
from bridge_models import exported, loaded, on_ranks, save
from models import randomise
from safetensors.torch import save_file
from sending import assert_same, send
from vllm_servers import Server, serve

import weightcast as wc

TOKENS = list(range(3, 43))


def randomised(folder, sharding):
    """A bridge that knows only the config, so that the model may have more than the checkpoint."""
    config = bridge_models.transformers.AutoConfig.from_pretrained(folder)
    bridge = bridge_models.AutoBridge.from_hf_config(config)
    chunks = bridge_models.build(bridge, **sharding)
    for chunk in chunks:
        randomise(chunk.module, seed=1)
    return bridge, chunks


def send_and_export(folder, sharding):
    bridge, chunks = randomised(folder, sharding)
    return send(chunks, folder, converter=bridge), exported(bridge, chunks)


@pytest.mark.parametrize(
    ("model_type", "ranks", "sharding"),
    [
        ("qwen3_next", 2, {"tp": 2}),
        ("qwen3_next", 4, {"tp": 2, "ep": 2, "mtp_num_layers": 1}),
        ("qwen3_next", 4, {"pp": 2, "ep": 2, "mtp_num_layers": 1}),
        ("gpt_oss", 2, {"tp": 2, "etp": 1}),
        ("gpt_oss", 4, {"tp": 2, "pp": 2, "ep": 2, "etp": 1}),
        ("qwen3", 2, {"pp": 2, "vpp": 2}),
    ],
)
def test_ranks_send_their_own_slices_of_the_export(tmp_path, model_type, ranks, sharding):
    save(tmp_path, model_type, **{"num_hidden_layers": 4} if "vpp" in sharding else {})
    records = on_ranks(ranks, send_and_export, tmp_path, sharding)
    assert_same(records[0][0].tensors, records[0][1])
    for sent, _ in records:
        assert (sent.collectives, sent.log) == (0, [])
        assert sent.copied_bytes < 1024  # a norm, to which the converter adds one
        is_tied = model_type == "qwen3"  # The export then has the embedding twice.
        assert is_tied or sent.offered_bytes <= sent.held_bytes


def export_to(folder, initial):
    tensors = exported(*loaded(initial))
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text((initial / "config.json").read_text())


def update_server(initial, url, sharding):
    """The scores after other weights, after the checkpoint's, and after those once more."""
    bridge, chunks = randomised(initial, sharding)
    server, scores = Server(url, None), []
    trainer = wc.from_megatron(chunks, initial, converter=bridge)
    with wc.attach(trainer, [wc.VLLM(url)]) as engines:
        for version in (1, 2, 3):
            if version == 2:
                bridge.load_hf_weights(chunks, initial)
            engines.update(version)
            scores.append(server.scores(TOKENS) if dist.get_rank() == 0 else None)
        engines.check()
    return scores


@pytest.mark.parametrize("model_type", ["qwen3_next", "gpt_oss"])
def test_a_real_vllm_equals_a_cold_load_of_the_export(tmp_path, tmp_path_factory, model_type):
    initial = save(tmp_path_factory.mktemp("initial"), model_type)
    on_ranks(1, export_to, tmp_path, initial)
    with serve(tmp_path, "--skip-tokenizer-init", "--no-enable-prefix-caching") as server:
        cold = server.scores(TOKENS)
        for sharding in ({"tp": 2, "etp": 1 if model_type == "gpt_oss" else 2}, {"ep": 2}):
            other, same, unchanged = on_ranks(2, update_server, initial, server.url, sharding)[0]
            assert other != cold
            assert same == unchanged == cold
