"""Quantised servers and drafts cannot generate here, so only their weights are compared."""

import pytest
import torch
from actors import COLOCATED
from kernels import as_on_a_gpu, with_drafts
from models import quantised
from rollout import serving, write_checkpoint
from test_drafts import SPECULATION
from test_repacking import SCHEMES

pytestmark = pytest.mark.slow

UNQUANTISED = ["in_proj_a", "in_proj_b", "in_proj_ba"]


def assert_equals_cold_load(actor, engine):
    """The actor's weights of seed 7 are those from which the engine has started.

    Returns the tensors that other weights change.
    """
    actor.set_engines({0: engine.url})
    actor.train(1)
    engine.take_update(actor)
    changed = engine.differs_from(engine.cold)
    actor.train(7)
    assert engine.take_update(actor)["collectives"] == 0
    assert not engine.differs_from(engine.cold)
    return changed


def export_of(start_actor, base, **flags):
    with start_actor(base, **flags) as actor:
        actor.train(7)
        return actor.exported()[0]


def is_fp8(name):
    return name.endswith(("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight"))


@pytest.mark.parametrize(("scheme", "layout"), [("fp8", {"tp": 2}), ("int4", {"ep": 2})])
def test_a_quantised_server(start_actor, base, tmp_path, scheme, layout):
    """As in slime, `--hf-checkpoint` is the quantised one, and the actor has BF16."""
    _, quantisation, _, config = SCHEMES[scheme]
    is_chosen = is_fp8 if scheme == "fp8" else lambda name: ".experts." in name
    if scheme == "fp8":
        layers = [f"model.language_model.layers.0.linear_attn.{it}" for it in UNQUANTISED]
        config = config | {"modules_to_not_convert": ["visual", *layers]}
    else:
        others = ("visual", "linear_attn", "shared_expert")
        config = config | {"ignore": [*config["ignore"], *(f"re:.*{it}.*" for it in others)]}
    codes = quantised(export_of(start_actor, base, **layout), quantisation, is_chosen)
    folder = write_checkpoint(tmp_path / "model", base, codes, quantization_config=config)
    with (
        serving(folder, is_colocated=True, prepare=as_on_a_gpu) as engine,
        start_actor(folder, **layout, **COLOCATED) as actor,
    ):
        changed = assert_equals_cold_load(actor, engine)
    assert {engine.cold[name][0].dtype for name in changed} & {torch.float8_e4m3fn, torch.int32}


def test_a_draft_takes_the_layer_for_multi_token_prediction(start_actor, base, tmp_path):
    flags = {"tp": 2, "mtp_num_layers": 1}
    folder = write_checkpoint(tmp_path / "model", base, export_of(start_actor, base, **flags))
    with (
        serving(folder, False, f"{SPECULATION} NEXTN", with_drafts) as engine,
        start_actor(folder, **flags) as actor,
    ):
        assert any(":draft:fc" in name for name in assert_equals_cold_load(actor, engine))
