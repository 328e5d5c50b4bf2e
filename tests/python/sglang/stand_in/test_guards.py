"""Ways in which a server could be left computing another model, against the stand-in."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from jobs import LOADER, Job, engine
from stand_in import RefusedError
from stand_in_model import CONFIG, checkpoint

import weightcast as wc

NOVEL = CONFIG | {"model_type": "novel"}
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
OUTPUT = "model.layers.0.self_attn.o_proj.weight"
FP8 = torch.float8_e4m3fn


@pytest.fixture(params=["gateway", "loader"])
def either(request, serve):
    loaders = [LOADER] if request.param == "loader" else []
    return lambda **settings: serve(blocked=False, custom_weight_loader=loaders, **settings)


def without(*names):
    return {name: it for name, it in checkpoint(0).items() if name not in names}


def floats():
    """Master weights, which bfloat16 cannot hold."""
    return {name: it.float() + 1e-4 for name, it in checkpoint(1).items()}


def sending(weights, dtype=None, config=None):
    shards = [
        dataclasses.replace(wc.Shard.whole(name, it), dtype=dtype if it.itemsize > 1 else None)
        for name, it in weights.items()
    ]
    return wc.Trainer(shards=shards, config=json.dumps(config) if config else "")


def refused(server, message, weights=None, trainer=None, **arguments):
    with pytest.raises(wc.Error, match=f"(?s){message}"):
        Job([engine(server, **arguments)], weights, trainer=trainer)
    assert "pause_generation" not in server.log


def record_loads(server):
    loaded = {}
    server.workers[0].model.load_weights = loaded.update
    return loaded


# Weights that no update would write


def test_dummy_weights_take_a_whole_model_and_no_frozen_part(either):
    server = either(load_format="dummy")
    refused(server, "dummy.*embed_tokens", without(EMBEDDING), frozen=[EMBEDDING])
    refused(server, "dummy.*embed_tokens", frozen=[EMBEDDING])  # though the trainer has it
    with Job([engine(server, frozen=["*.inv_freq"])]) as job:
        job.update(1)
    assert server.holds(1)


def test_dummy_weights_are_refused_with_a_buffer_that_no_checkpoint_holds(either):
    server = either(load_format="dummy", config=NOVEL, stored=checkpoint(0))
    server.workers[0].model.model.register_buffer("normalizer", torch.tensor(8.0))
    refused(server, "dummy")


def test_a_server_that_can_lose_its_weights_takes_no_frozen_part(either):
    message = "embed_tokens.*--enable-weights-cpu-backup"
    refused(either(enable_memory_saver=True), message, without(EMBEDDING), frozen=[EMBEDDING])
    server = either(enable_memory_saver=True, enable_weights_cpu_backup=True)
    with Job([engine(server, frozen=[EMBEDDING])], without(EMBEDDING)) as job:
        job.update(1)
        server.release_and_resume("weights")
        job.update(2, [NORM])


def test_the_gateway_does_not_send_half_of_a_fused_weight(serve):
    plain, half = serve(blocked=False), serve(blocked=False)
    with pytest.raises(wc.Error, match="q_a_proj"):
        Job([engine(plain), engine(half, frozen=["*.q_a_proj.weight"])]).update(1)
    assert half.holds(0)


def test_a_release_without_a_backup_needs_a_full_update(either):
    server = either(enable_memory_saver=True)
    with Job([engine(server)]) as job:
        job.update(1)
        server.release_and_resume("weights")
        with pytest.raises(wc.EngineError, match="send a full update"):
            job.update(2, [NORM])
        assert server.log.count("pause_generation") == 1
        with pytest.raises(wc.EngineError, match=r"release.*dropped the weights; send a full"):
            job.attachment.resume()
        assert server.log.count("continue_generation") == 1
        job.update(2, resume=False)
        job.attachment.resume()
    assert (server.holds(2), server.version, server.is_paused) == (True, "2", False)


@pytest.mark.parametrize("memory_saver", [False, True])
def test_a_failed_first_update_leaves_a_dummy_server_as_it_was(either, memory_saver):
    def refuse():
        raise RefusedError("busy")

    server, busy = either(load_format="dummy", enable_memory_saver=memory_saver), either()
    busy.before["pause_generation"] = refuse
    with Job([engine(server), engine(busy)]) as job:
        with pytest.raises(wc.EngineError, match="busy"):
            job.update(1)
        assert (server.version, server.is_paused) == ("default", False)
        busy.before.clear()
        job.update(1)

        server.release_and_resume("weights")
        busy.before["pause_generation"] = refuse
        with pytest.raises(wc.EngineError, match="busy"):
            job.update(2)
    assert (server.version, server.is_paused) == (
        "incomplete" if memory_saver else "1",
        memory_saver,
    )


def test_a_server_that_has_restarted_since_its_update_is_not_resumed(either):
    server = either()
    with Job([engine(server)]) as job:
        job.update(1, resume=False)
        server.restart(load_format="dummy")
        with pytest.raises(wc.EngineError, match=r"restarted|no longer reports"):
            job.attachment.resume()
    assert "continue_generation" not in server.log


def test_the_loader_takes_a_partial_update_after_a_release_of_the_cache_alone(serve):
    server = serve(custom_weight_loader=[LOADER], enable_memory_saver=True)
    with Job([engine(server)]) as job:
        job.update(1)
        server.release_and_resume("kv_cache")
        job.update(2, [NORM])


def test_a_tower_that_the_trainer_lacks_must_outlast_a_release(serve):
    settings = {"config": NOVEL, "stored": checkpoint(0) | {"visual.w": torch.ones(2)}}
    refused(serve(enable_memory_saver=True, **settings), r"would lose visual\.w")
    with Job([engine(serve(**settings))]) as job:
        job.update(1)


@pytest.mark.parametrize(
    "flag", [{"offload_group_size": 2}, {"kt_weight_path": "/w"}, {"weight_cache_mode": "client"}]
)
def test_weights_out_of_the_loaders_reach_are_refused(either, flag):
    refused(either(**flag), "--" + next(iter(flag)).replace("_", "-"))


# Restarts and other writers


@pytest.mark.parametrize(
    "upset",
    [
        lambda server: server.restart(),
        lambda server: server.restart(weight_version="1"),
        lambda server: setattr(server, "version", "9"),
    ],
    ids=["restarted", "restarted under the same version", "updated by another"],
)
def test_a_partial_update_needs_every_server_at_the_last_version(either, upset):
    sound, other = either(), either()
    with Job([engine(sound), engine(other)]) as job:
        job.update(1)
        upset(other)
        with pytest.raises(wc.EngineError, match=f"{other.url}.*send a full update"):
            job.update(2, [NORM])
    assert (sound.log + other.log).count("pause_generation") == 2


def test_the_gateway_takes_a_restarted_server_back_unless_its_flags_differ(serve):
    server = serve(blocked=False)
    with Job([engine(server, frozen=[HEAD])], without(HEAD)) as job:
        job.update(1)
        server.restart()
        job.update(0)
        assert server.holds(0)
        server.restart(load_format="dummy")
        with pytest.raises(wc.EngineError, match="other flags; attach again"):
            job.update(2)
    assert server.log.count("pause_generation") == 2


# Configs


def test_another_rotary_base_is_refused_unless_it_is_named(either):
    server = either(config=CONFIG | {"rope_theta": 1e4})
    trainer = sending(checkpoint(1), config=CONFIG | {"rope_theta": 5e5, "use_cache": False})
    refused(server, "rope_theta", trainer=trainer)
    with Job([engine(server, config_differences=["*rope_theta"])], trainer=trainer) as job:
        job.update(1)
    assert server.holds(1)


ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("config", "override", "field"),
    [
        (CONFIG, {"rms_norm_eps": 0.1}, "rms_norm_eps"),
        (CONFIG | ROPE, {"rope_scaling": YARN}, "rope"),
        (NOVEL | {"text_config": {"eps": 1, "n": 2}}, {"text_config": {"eps": 3}}, "in [^,]*eps"),
    ],
)
def test_the_gateway_compares_what_the_servers_flags_override(serve, config, override, field):
    plain = serve(config=config)
    server = serve(config=config, json_model_override_args=json.dumps(override))
    with pytest.raises(wc.Error, match=f"{server.url}.*{field}"):
        Job([engine(plain, server)], trainer=sending(checkpoint(1), config=config))


def test_the_gateway_needs_the_servers_config(serve, tmp_path, monkeypatch):
    server = serve(model_path="maker/model")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    refused(server, "needs its config.json.*`config`")

    cached = tmp_path / "models--maker--model"
    for path, text in {"refs/main": "abc", "snapshots/abc/config.json": json.dumps(CONFIG)}.items():
        (cached / path).parent.mkdir(parents=True)
        (cached / path).write_text(text)
    with Job([engine(server)]) as job:
        job.update(1)
    assert server.holds(1)


# Dtypes


def quantised(codes=FP8):
    scale = {f"{OUTPUT}_scale": torch.ones(64, 1)}
    return checkpoint(0) | {OUTPUT: checkpoint(0)[OUTPUT].to(codes)} | scale


def test_codes_are_not_cast_into_floats(either):
    for config in (CONFIG, NOVEL):
        weights = checkpoint(0) | {OUTPUT: checkpoint(0)[OUTPUT].to(torch.int8)}
        refused(either(config=config), "int8", weights)


SCHEME = {"quantization_config": {"quant_method": "compressed-tensors"}}
OTHER_CODES = {"model.layers.1.self_attn.o_proj.weight": torch.ones(64, 16, dtype=torch.int8)}


@pytest.mark.parametrize(
    ("settings", "weights", "message"),
    [
        ({"config": NOVEL | {"text_config": SCHEME}}, checkpoint(0), "trainer's are not"),
        ({"config": NOVEL, "torchao_config": "int8wo"}, checkpoint(0), "trainer's are not"),
        (
            {"config": NOVEL | SCHEME},
            quantised(torch.bfloat16) | OTHER_CODES,
            "bfloat16 beside .*weight_scale",
        ),
        ({"config": NOVEL | SCHEME, "stored": quantised(torch.int8)}, quantised(), "int8.*float8"),
        (
            {"config": NOVEL | SCHEME, "stored": quantised() | OTHER_CODES},
            quantised(),
            "layers.1.*int8.*bfloat16",
        ),
    ],
    ids=["nested scheme", "torchao", "stale scale", "other codes", "one layer in floats"],
)
def test_the_gateway_casts_nothing_into_codes(serve, settings, weights, message):
    refused(serve(**settings), message, weights)


BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


def in_blocks():
    specs = wc.Model.parse(json.dumps(CONFIG | BLOCKS)).tensors()
    return {spec.name: torch.ones(spec.shape).to(spec.dtype) for spec in specs}


def test_a_scheme_from_the_servers_flags_outranks_its_folder(serve):
    flags = {"load_format": "dummy", "json_model_override_args": json.dumps(BLOCKS)}
    server, weights = serve(stored=checkpoint(0), **flags), in_blocks()
    mixed = {name: it for name, it in weights.items() if name != f"{OUTPUT}_scale_inv"}
    refused(server, "o_proj.*codes cannot be cast", mixed | {OUTPUT: checkpoint(0)[OUTPUT]})
    loaded = record_loads(server)
    with Job([engine(server)], trainer=sending(weights)) as job:
        job.update(1)
    assert (loaded.keys(), loaded[OUTPUT].dtype) == (weights.keys(), FP8)


def test_calibrated_cache_scales_must_outlast_dummy_weights_if_the_cache_uses_them(serve):
    stored = in_blocks() | {"model.layers.0.self_attn.k_scale": torch.ones(1)}
    settings = {"config": CONFIG | BLOCKS, "stored": stored, "load_format": "dummy"}
    server = serve(kv_cache_dtype="fp8_e4m3", **settings)
    refused(server, "dummy.*k_scale", in_blocks())
    Job([engine(server)], stored).attachment.close()
    Job([engine(serve(**settings))], in_blocks()).attachment.close()


def test_the_gateway_passes_on_codes_and_their_unrounded_scales(serve):
    weights = quantised() | {f"{OUTPUT}_scale": torch.full((64, 1), 1.0001)}
    server = serve(config=NOVEL | SCHEME, stored=weights)
    loaded = record_loads(server)
    with Job([engine(server)], trainer=sending(weights, dtype=torch.bfloat16)) as job:
        job.update(1)
    assert loaded[OUTPUT].view(torch.uint8).equal(weights[OUTPUT].view(torch.uint8))
    assert loaded[f"{OUTPUT}_scale"].equal(weights[f"{OUTPUT}_scale"])


@pytest.mark.parametrize("config", [CONFIG, NOVEL], ids=["known", "unknown"])
def test_what_a_server_keeps_in_float32_arrives_unrounded(either, config):
    server, weights = either(config=config), floats()
    with Job([engine(server)], trainer=sending(weights, dtype=torch.bfloat16)) as job:
        report = job.update(1)
    model, bias = server.workers[0].model, "model.layers.0.mlp.gate.e_score_correction_bias"
    assert model.get_parameter(bias).equal(weights[bias])
    assert model.get_parameter(OUTPUT).equal(weights[OUTPUT].bfloat16())
    assert report.bytes_received_max < 0.51 * sum(it.nbytes for it in weights.values())


def test_the_gateway_takes_routers_convolutions_and_stored_float32_unrounded(serve):
    shapes = {"a.gate.weight": (64, 64), "a.conv1d.weight": (64, 1, 4), "a.kept.weight": (64, 64)}
    weights = {name: torch.randn(it) for name, it in (shapes | {OUTPUT: (64, 64)}).items()}
    stored = {name: it if "kept" in name else it.bfloat16() for name, it in weights.items()}
    server = serve(config=NOVEL, stored=stored)
    loaded = record_loads(server)
    with Job([engine(server)], trainer=sending(weights, dtype=torch.bfloat16)) as job:
        job.update(1)
    torch.testing.assert_close(loaded, weights | {OUTPUT: stored[OUTPUT]}, rtol=0, atol=0)


@pytest.mark.parametrize("name", [OUTPUT, NORM])
@pytest.mark.parametrize(
    "settings", [{"dtype": "half"}, {"config": CONFIG | {"dtype": "float32"}}], ids=["flag", "auto"]
)
def test_what_would_overflow_a_float16_server_is_refused(either, settings, name):
    server, weights = either(**settings), checkpoint(1)
    server.workers[0].model.half()
    with Job([engine(server)], trainer=sending(weights)) as job:
        job.update(1)
        weights[name].view(-1)[3] = 1e5
        with pytest.raises(wc.WeightsError, match=name):
            job.update(2)
    assert (server.log.count("pause_generation"), server.version) == (1, "1")


def test_servers_of_two_dtypes_in_one_list_each_get_their_own_rounding(serve):
    wide, narrow, weights = serve(), serve(dtype="float16"), checkpoint(1)
    weights[OUTPUT][0, 0] = 1e-10  # which float16 flushes to zero
    with Job([engine(wide, narrow)], trainer=sending(weights)) as job:
        job.update(1)
        assert wide.workers[0].model.get_parameter(OUTPUT).equal(weights[OUTPUT])
        weights[OUTPUT][0, 0] = 1e5
        with pytest.raises(wc.WeightsError, match=OUTPUT):
            job.update(2)


# Ties


@pytest.mark.parametrize("config", [CONFIG, NOVEL], ids=["known", "unknown"])
def test_tied_embeddings_take_only_equal_tensors(either, config):
    server, weights = either(config=config | {"tie_word_embeddings": True}), checkpoint(1)
    model = server.workers[0].model
    model.lm_head.weight = model.model.embed_tokens.weight
    weights[HEAD] = weights[EMBEDDING].clone()
    with Job([engine(server)], trainer=sending(weights)) as job:
        job.update(1)
        weights[HEAD][5, 5] += 1
        with pytest.raises(wc.WeightsError, match="lm_head"):
            job.update(2)
    assert model.lm_head.weight[:100].equal(weights[EMBEDDING])
    assert server.log.count("pause_generation") == 1


def test_the_gateway_refuses_a_tied_head_without_its_embedding(serve):
    server = serve(blocked=False, config=CONFIG | {"tie_word_embeddings": True})
    refused(server, "send the embedding too", frozen=[EMBEDDING])


# Names


def renamed(rename):
    return {rename(name): it for name, it in checkpoint(0).items()}


@pytest.mark.parametrize(
    "settings",
    [{}, {"config": NOVEL}, {"config": NOVEL, "stored": checkpoint(0)}],
    ids=["known", "unknown", "unknown with its checkpoint"],
)
@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (renamed("base_model.model.{}".format), r"prefix `base_model\.model\.`"),
        (renamed("_orig_mod.{}".format), r"prefix `_orig_mod\.`"),
        (checkpoint(0) | {"model.layers.0.mlp.experts.lora_A.weight": torch.ones(2, 2)}, "LoRA"),
    ],
    ids=["PEFT", "compiled", "adapter"],
)
def test_names_that_sglang_would_skip_are_explained(either, settings, weights, message):
    refused(either(**settings), message, weights)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (checkpoint(0) | {"model.extra.weight": torch.ones(2)}, r"lacks model\.extra"),
        (without(HEAD), "lm_head"),
        ({name: it for name, it in checkpoint(0).items() if ".1." not in name}, "layers"),
        (checkpoint(0) | {NORM: torch.ones(3)}, r"norm\.weight is \[64\]"),
    ],
    ids=["extra", "no head", "no second stage", "shape"],
)
def test_an_unknown_family_is_held_against_its_checkpoint(serve, weights, message):
    refused(serve(config=NOVEL, stored=checkpoint(0)), message, weights)


def stacked(gate_up="gate_up_proj", experts=2):
    weights = {name: it for name, it in checkpoint(0).items() if ".experts." not in name}
    for path in (f"model.layers.{layer}.mlp.experts" for layer in (0, 1)):
        weights[f"{path}.{gate_up}"] = torch.ones(experts, 512, 64)
        weights[f"{path}.down_proj"] = torch.ones(experts, 64, 256)
    return weights


ONE_RANK = {name: it for name, it in checkpoint(0).items() if ".experts.1." not in name}
STACKING = CONFIG | {"model_type": "qwen3_vl_moe"}


@pytest.mark.parametrize(
    ("config", "stored", "weights", "message"),
    [
        (NOVEL, checkpoint(0), ONE_RANK, r"experts"),
        (NOVEL, stacked(), checkpoint(0), "experts"),
        (STACKING, stacked(), ONE_RANK, "65536 elements, where the trainer sends 32768"),
        (STACKING, checkpoint(0), stacked(experts=1), "experts of every rank"),
        (STACKING, checkpoint(0), stacked("w13_weight"), "w13_weight"),
        (NOVEL, checkpoint(0), stacked(), "experts"),
        (NOVEL, checkpoint(0), renamed(lambda it: it.replace("1.up_proj", "1.w3")), "w3"),
        (STACKING, None, stacked(), "folder with its safetensors"),
    ],
)
def test_every_expert_must_come_in_a_spelling_that_sglang_loads(
    serve, config, stored, weights, message
):
    refused(serve(config=config, stored=stored), message, weights)


def test_stacked_experts_are_sent_to_a_loader_that_takes_them(serve):
    Job([engine(serve(config=STACKING, stored=checkpoint(0)))], stacked()).attachment.close()


@pytest.mark.parametrize("source", ["safetensors", "index", "bin"])
def test_what_the_trainer_omits_must_be_frozen_or_untrained(serve, source):
    untrained = ["a.k_scale", "a.input_scale", "a.rotary_emb.inv_freq", "mtp.w", "audio_tower.w"]
    held = checkpoint(0) | {it: torch.ones(1) for it in [*untrained, "visual.a", "visual.b"]}
    server = serve(
        blocked=False, config=NOVEL, stored=held if source == "safetensors" else None, listed=held
    )
    if source == "bin":
        [index] = Path(server.arguments["model_path"]).glob("*.index.json")
        index.rename(index.with_name("pytorch_model.bin.index.json"))
    refused(server, r"has model\.norm\.weight, which.*`frozen`", without(NORM))
    refused(server, r"visual\.b", checkpoint(0) | {"visual.a": torch.ones(1)})
    Job([engine(server, frozen=[NORM])], without(NORM)).attachment.close()


def test_an_unknown_family_needs_a_list_of_its_tensors(serve):
    refused(serve(config=NOVEL, listed=()), "safetensors or their index")


def test_a_checkpoint_may_differ_in_what_sglang_spells_two_ways_or_never_reads(serve):
    stored = {f"language_model.{name}": it for name, it in stacked().items()}
    stored |= {"mtp.fc.weight": torch.ones(2), "model.layers.2.eh_proj.weight": torch.ones(2)}
    server = serve(config=STACKING | {"text_config": {}}, stored=stored, enable_memory_saver=True)
    with Job([engine(server)]) as job:
        job.update(1)
    assert server.holds(1)


# Encoders

TOWER = "visual.blocks.0.weight"
SEEING = NOVEL | {"vision_config": {}}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"dialect": "slime"}, "cannot flush the embeddings"),
        ({"language_only": True}, "runs its encoder elsewhere"),
        ({"dialect": "slime", "rl_on_policy_target": "fsdp"}, None),
        ({}, None),
    ],
)
def test_an_encoder_may_change_only_where_the_server_follows(serve, settings, reason):
    tower = torch.randn(64, 64)
    server = serve(config=SEEING, stored=checkpoint(0) | {TOWER: tower}, **settings)
    loaded = record_loads(server)
    weights = checkpoint(1) | {TOWER: tower.bfloat16()}
    with Job([engine(server)], trainer=sending(weights)) as job:
        job.update(1)
        weights[TOWER][0, 0] += 1
        if reason:
            with pytest.raises(wc.EngineError, match=f"changed {TOWER}.*{reason}"):
                job.update(2)
            assert TOWER not in loaded
        else:
            job.update(2)
            assert loaded[TOWER].equal(weights[TOWER])


def test_an_encoder_that_cannot_be_compared_is_refused_by_an_older_server(serve):
    weights = checkpoint(1) | {TOWER: torch.ones(2)}
    refused(serve("slime", config=SEEING, listed=weights), "cannot flush the embeddings", weights)


def test_glms_routers_are_refused_where_the_server_would_keep_a_copy_of_the_old(serve):
    config = CONFIG | {"model_type": "glm4_moe"}
    refused(serve("slime", config=config), "GLM's old routers", checkpoint(1))
    for server, frozen in [
        (serve("slime", config=config, blocked=False), ["*.mlp.gate.weight"]),
        (serve("session", config=config), []),
    ]:
        with Job([engine(server, frozen=frozen)]) as job:
            job.update(1)
