"""Names that SGLang would skip, or that the trainer omits, against the stand-in."""

from pathlib import Path

import pytest
import torch
from jobs import Job, engine
from offers import HEAD, NORM, NOVEL, refused, without
from stand_in_model import CONFIG, checkpoint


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
    untrained = ["a.k_scale", "a.input_scale", "a.prob_output_scale", "a.rotary_emb.inv_freq"]
    untrained += ["mtp.w", "audio_tower.w"]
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
