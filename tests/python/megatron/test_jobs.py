"""Real Megatron-core trainers under mpirun. One job runs every case, and these read its records."""

import cpu_shims
import export
import job
import models
import pytest
import ranks
import torch
import transformers
from safetensors.torch import save_file

# Bounds on `errors`: for every token in float32, and for the median one in bfloat16, where rounding
# can send a token to other experts.
ROUNDING, BFLOAT16_ROUNDING = 1e-4, 2**-6
EXAMPLES = {flag: job.example.small_config(experts=flag == "ep") for flag in ("tp", "pp", "ep")}
CONFIGS = EXAMPLES | {name: case.config for name, case in job.SHARDINGS.items()}


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """Gives those of one case's ranks that had one role."""
    folder = tmp_path_factory.mktemp("records")
    ranks.mpirun(job.RANKS, job.__file__, folder, timeout=500)

    def load(case, role):
        held = (torch.load(job.folder_of(folder, case) / f"{it}.pt") for it in range(job.RANKS))
        found = [record for record in held if record["role"] == role]
        assert found
        return found

    return load


def cold_load(checkpoint, config, folder):
    config.save_pretrained(folder)
    save_file({name: it.clone() for name, it in checkpoint.items()}, folder / "model.safetensors")
    model, faults = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(faults.values())
    return model


def differing(one, other):
    """The names of the tensors whose bits differ."""
    assert one.keys() == other.keys()
    return [
        name for name in one if not one[name].view(torch.uint8).equal(other[name].view(torch.uint8))
    ]


def megatron_logits(records, config, key="logits"):
    slices = {it["tp"]: it[key] for it in records if it[key] is not None}
    return torch.cat([slices[tp] for tp in sorted(slices)], -1)[..., : config.vocab_size]


def errors(logits, truth):
    """For each token, the norm of its logits' difference over that of its logits."""
    return (logits.float() - truth).norm(dim=-1) / truth.norm(dim=-1)


def test_the_example_learns_to_count_as_a_program():
    output = ranks.mpirun(3, cpu_shims.__file__, job.example.__file__, "--tp", 2)

    counts = str(list(range(1, 9)))
    assert f"version 8 counts {counts}" in output
    assert "version 1 counts" in output
    assert f"version 1 counts {counts}" not in output


@pytest.mark.parametrize("case", CONFIGS)
def test_engines_equal_an_independent_export_bit_for_bit(records, case, tmp_path):
    checkpoint = export.export(records(case, "trainer"), CONFIGS[case])
    expected = cold_load(checkpoint, CONFIGS[case], tmp_path).state_dict()

    for engine in records(case, "engine"):
        assert differing(engine["tensors"], expected) == []


@pytest.mark.parametrize("case", CONFIGS)
def test_engines_agree_with_megatrons_forward_pass(records, case):
    truth = megatron_logits(records(case, "trainer"), CONFIGS[case])

    for engine in records(case, "engine"):
        assert errors(engine["logits"], truth).max() < ROUNDING


@pytest.mark.parametrize("case", EXAMPLES)
def test_engines_agree_in_the_dtype_that_both_sides_run_in(records, case):
    truth = megatron_logits(records(case, "trainer"), EXAMPLES[case], "bfloat16_logits")

    for engine in records(case, "engine"):
        assert errors(engine["bfloat16_logits"], truth).median() < BFLOAT16_ROUNDING


@pytest.mark.parametrize("case", EXAMPLES)
def test_the_last_step_changed_every_matrix_and_more_than_rounding(records, case, tmp_path):
    config, trainers = EXAMPLES[case], records(case, "trainer")
    stale = export.export([it["before_last_step"] for it in trainers], config)
    fresh = export.export(trainers, config)

    assert set(differing(stale, fresh)) >= {name for name in fresh if fresh[name].dim() == 2}
    logits = cold_load(stale, config, tmp_path).float()(models.TOKENS).logits
    assert errors(logits, megatron_logits(trainers, config)).median() > 2 * BFLOAT16_ROUNDING


@pytest.mark.parametrize("case", CONFIGS)
def test_two_exchanged_slices_of_one_matrix_break_the_bounds(records, case, tmp_path):
    config, trainers = CONFIGS[case], records(case, "trainer")
    checkpoint = export.export(trainers, config)
    name = "model.layers.0.self_attn.o_proj.weight"
    checkpoint[name] = torch.cat(checkpoint[name].chunk(2, 1)[::-1], 1)

    logits = cold_load(checkpoint, config, tmp_path).float()(models.TOKENS).logits
    assert errors(logits, megatron_logits(trainers, config)).median() > 2 * BFLOAT16_ROUNDING


@pytest.mark.parametrize("case", job.RESHARDINGS)
def test_a_second_megatron_model_receives_in_another_sharding(records, case):
    config = job.RESHARDINGS[case].config
    trainers, receivers = records(case, "trainer"), records(case, "receiver")

    # The export also compares the tied copies, and the replicas.
    assert differing(export.export(receivers, config), export.export(trainers, config)) == []
    truth = megatron_logits(trainers, config)
    assert errors(megatron_logits(receivers, config), truth).max() < ROUNDING
    for name, slices in export.gather(receivers, config).items():
        if name in ("embedding.word_embeddings.weight", "output_layer.weight"):
            padding = torch.cat(slices)[config.vocab_size :]
            assert padding.numel() > 0
            assert not padding.any()


def test_an_update_finishes_an_overlapped_gather(records, tmp_path):
    config, trainers = EXAMPLES["tp"], records("overlap", "trainer")

    with pytest.raises(AssertionError, match=r"replicas of .* differ"):
        export.export([it["ungathered"] for it in trainers], config)
    checkpoint = export.export([it["undisturbed"] for it in trainers], config)
    expected = cold_load(checkpoint, config, tmp_path).state_dict()
    for engine in records("overlap", "engine"):
        assert differing(engine["tensors"], expected) == []


def test_updates_leave_overlapped_training_as_it_would_have_been(records):
    for trainer in records("overlap", "trainer"):
        assert differing(trainer["tensors"], trainer["undisturbed"]["tensors"]) == []
