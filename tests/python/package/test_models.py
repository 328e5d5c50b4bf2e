import dataclasses
import json

import pytest
import ranks
import sample
import torch

import weightcast as wc

CONFIG = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 32,
    "dtype": "float32",
}


def gateless(config):
    hidden, inner = config.size("hidden_size").value, config.size("intermediate_size")
    cut = {"units": inner, "role": wc.Role.projection}
    up, down = (inner.value, hidden), (hidden, inner.value)
    rows = [
        wc.Row("mlp.up_proj.weight", up, "mlp.linear_fc1.weight", split=wc.Split.rows, **cut),
        wc.Row("mlp.down_proj.weight", down, "mlp.linear_fc2.weight", split="columns", **cut),
    ]
    mlp = wc.Block(rows, in_layer=lambda layer: layer > 0)
    blocks = wc.blocks
    attention = blocks.attention(config, qk_norm=True)
    return wc.Table([blocks.embedding(config), attention, mlp, blocks.head(config)])


def parse(family=None, **changes):
    return wc.Model.parse(json.dumps(CONFIG | changes), family)


def test_a_python_family_is_read_from_a_checkpoint_and_resharded(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    model = wc.Model.open(tmp_path, wc.Family("gateless", gateless))
    names = {spec.name for spec in model.tensors()}
    assert "model.layers.0.self_attn.q_norm.weight" in names
    assert "model.layers.0.mlp.up_proj.weight" not in names

    torch.manual_seed(0)
    whole = {spec.name: torch.randn(spec.shape) for spec in model.tensors()}
    wc.write_safetensors(tmp_path / "model.safetensors", whole)
    checkpoint = wc.Checkpoint.open(tmp_path)
    model.adopt(checkpoint.tensors())

    def trainer(rank):
        shards = []
        for tensor in model.trainer_tensors(wc.TrainerSizes(tp=2), rank):
            shards += wc.shards_of(tensor, torch.zeros(tensor.spec.shape))
        for shard in shards:
            checkpoint.read(shard)
        return wc.Trainer(shards=shards)

    parameters = wc.allocate_parameters(model.rollout_tensors(wc.RolloutSizes(), 0))
    rollout = wc.Rollout(parameters=parameters)
    with ranks.broadcasters([trainer(0), trainer(1)], [[rollout]]) as (first, second, engine):
        ranks.in_threads(lambda: first.update(1), lambda: second.update(1), engine.receive)

    held = {parameter.name: parameter.runtime[0] for parameter in parameters}
    layer = "model.layers.1."
    for name in "mlp.up_proj.weight", "mlp.down_proj.weight":
        assert torch.equal(held[layer + name], whole[layer + name])
    fused = torch.cat([whole[f"{layer}self_attn.{it}_proj.weight"] for it in "qkv"])
    assert torch.equal(held[layer + "self_attn.qkv_proj.weight"], fused)


def test_a_built_in_table_survives_the_trip_through_python():
    changes = {
        "model_type": "qwen3_5_moe",
        "text_config": CONFIG
        | {"num_experts": 4, "moe_intermediate_size": 8, "full_attention_interval": 2},
        "vision_config": {"depth": 1},
    }
    [family] = [it for it in wc.built_in_families() if it.name == "qwen3_5_moe"]
    own = parse(dataclasses.replace(family, name="mine"), **changes)
    built_in = parse(**changes)
    assert (own.family, built_in.family) == ("mine", "qwen3_5_moe")
    trainer, rollout = wc.TrainerSizes(tp=2, ep=2), wc.RolloutSizes(tp=2, dp=2, ep=4)
    assert own.trainer_tensors(trainer, 1) == built_in.trainer_tensors(trainer, 1)
    assert own.rollout_tensors(rollout, 1) == built_in.rollout_tensors(rollout, 1)
    assert wc.Role.experts_gate_up in {it.role for it in own.rollout_tensors(rollout, 1)}


def test_experts_take_the_checkpoints_names():
    def table(config):
        sizes = {"count": wc.Size(2, "experts"), "intermediate": config.size("intermediate_size")}
        block = wc.blocks.experts(config, **sizes, module="moe", gate="w1", up="w3", down="w2")
        return wc.Table([wc.blocks.embedding(config), block, wc.blocks.head(config)])

    shapes = {spec.name: spec.shape for spec in parse(wc.Family("moe", table)).tensors()}
    found = [shapes[f"model.layers.1.moe.experts.1.w{i}.weight"] for i in (1, 2, 3)]
    assert found == [(24, 16), (16, 24), (24, 16)]


def test_errors_of_models_and_families_keep_their_class(tmp_path):
    with pytest.raises(wc.ModelError, match="num_attention_heads"):
        parse().check(wc.RolloutSizes(tp=3))
    with pytest.raises(wc.ModelError, match="intermediate_size"):
        parse(wc.Family("gateless", gateless), intermediate_size=None)
    with pytest.raises(wc.ModelError, match="too odd"):
        parse(wc.Family("fussy", lambda config: config.refuse("too odd")))
    with pytest.raises(ZeroDivisionError):
        parse(wc.Family("broken", sample.raising(ZeroDivisionError())))
    with pytest.raises(wc.UsageError, match="Table"):
        parse(wc.Family("empty", lambda _: None))
    with pytest.raises(wc.CheckpointError):
        wc.Checkpoint.open(tmp_path)
    assert parse("llama", model_type="unheard_of").family == "llama"
