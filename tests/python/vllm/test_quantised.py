"""A trainer's floats give a quantised vLLM what an independently quantised checkpoint would."""

import dataclasses
import io
import logging

import torch
from in_process import (
    attach,
    launch_another,
    refused,
    saved,
    scores,
    sending,
    tiny,
    worker_of,
)
from quantised_checkpoints import (
    FORMATS,
    GPT_OSS,
    MODELOPT_CHANNELS,
    Format,
    compressed_tensors,
    group,
    quantised,
    save,
)
from safetensors.torch import load_file
from without_kernels import remove_kernels

import weightcast as wc

FORKED = True

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
MODELS = {
    "llama": {"hidden_size": 256, "intermediate_size": 512},
    "qwen3_moe": EXPERTS | {"hidden_size": 256, "head_dim": 64, "mlp_only_layers": [0]},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 2,
        "q_lora_rank": 128,
        "kv_lora_rank": 512,
    },
    "gpt_oss": {"hidden_size": 256, "head_dim": 64, "num_local_experts": 4},
}


@dataclasses.dataclass
class Versions:
    """A model's config, and two versions of its floats under the checkpoint's names."""

    config: object
    first: dict
    second: dict


def versions_of(model_type, folder):
    models = [tiny(model_type, seed, torch.bfloat16, **MODELS[model_type]) for seed in (0, 1)]
    files = [
        saved(it, folder / f"floats {at}") / "model.safetensors" for at, it in enumerate(models)
    ]
    return Versions(models[0].config, *map(load_file, files))


def stacked(floats, is_transposed=False):
    """The same floats, with each layer's experts in two stacks."""
    made = {name: it for name, it in floats.items() if ".experts." not in name}
    for parent in {name.partition(".experts.")[0] for name in floats.keys() - made.keys()}:
        gate, up, down = (
            torch.stack([floats[f"{parent}.experts.{at}.{it}_proj.weight"] for at in range(4)])
            for it in ("gate", "up", "down")
        )
        for name, stack in {"gate_up": torch.cat([gate, up], 1), "down": down}.items():
            made[f"{parent}.experts.{name}_proj"] = (
                stack.mT.contiguous() if is_transposed else stack
            )
    return made


def start(folder, model, form, floats, more=None, **settings):
    stored = quantised(floats, form) | (more or {})
    return launch_another(save(folder, model.config, form, stored), **settings)


def test_an_int8_server_equals_a_cold_load(tmp_path):
    model, form = versions_of("llama", tmp_path), FORMATS["INT8"]
    cold = scores(start(tmp_path / "cold", model, form, model.first))
    size = sum(it.nbytes for it in quantised(model.first, form).values())

    llm = start(tmp_path / "hot", model, form, model.second)
    assert not scores(llm).equal(cold)
    logging.getLogger("vllm").addHandler(logging.StreamHandler(log := io.StringIO()))
    with attach(sending(model.first), llm) as engines:
        assert engines.update(1).bytes_received_max <= 1.1 * size
        engines.check()
    assert scores(llm).equal(cold)
    assert "Attempted to load" not in log.getvalue()

    # As verl starts it: with an unquantised model's config, and no weights.
    model.config.save_pretrained(tmp_path / "bare")
    injected = {"quantization_config": form.config}
    llm = launch_another(tmp_path / "bare", load_format="dummy", hf_overrides=injected)
    with attach(sending(model.first), llm) as engines:
        engines.update(1)
    assert scores(llm).equal(cold)


def bytes_by_name(llm, loaded):
    """What each layer was last loaded with, and the tensors that it has now."""
    found = {}
    for path, layer in worker_of(llm).get_model().named_modules():
        tensors = {f"{name} as loaded": it for name, it in loaded.get(layer, {}).items()}
        for name, it in (layer._parameters | layer._buffers | vars(layer) | tensors).items():
            if isinstance(it, torch.Tensor) and "cache" not in name:
                found[f"{path}.{name}"] = it.data.flatten().clone().view(torch.uint8)
    loaded.clear()
    return found


def differences(one, other):
    return [name for name in one if not one[name].equal(other[name])]


def assert_like_a_cold_load(folder, model, form, loaded, trainers=(dict,)):
    """Each of `trainers` gives the floats in the way that some trainer would offer them."""
    cold = bytes_by_name(start(folder / "cold", model, form, model.first), loaded)
    assert any(name.endswith(("_scale as loaded", "_inv as loaded")) for name in cold)
    if form is FORMATS["NVFP4A16"]:  # a cold load leaves these uninitialised, and never uses them
        cold = {name: it for name, it in cold.items() if "input_global_scale" not in name}
    llm = start(folder / "hot", model, form, model.second, load_format="dummy")
    for offer in trainers:
        held = offer(model.second)
        with attach(sending(held), llm) as engines:
            engines.update(1)
            held.update(offer(model.first))
            engines.update(2)
        assert differences(cold, bytes_by_name(llm, loaded)) == []
    return cold


def test_each_format_reaches_real_layers_as_its_checkpoint_would(tmp_path):
    loaded, model = remove_kernels(), versions_of("qwen3_moe", tmp_path)
    more = {
        "fp8 by block": [stacked],
        "W4A16": [stacked, lambda floats: stacked(floats, is_transposed=True)],
        "ModelOpt NVFP4": [stacked],
    }
    for name, form in FORMATS.items():
        print(name)
        assert_like_a_cold_load(tmp_path / name, model, form, loaded, [dict, *more.get(name, [])])

    # A stack has one scale for gate and up, so here they have the same largest magnitude.
    for name in [it for it in model.first if ".experts." in it and "up_proj" in it]:
        model.first[name] = -model.first[name.replace("up_proj", "gate_proj")].flip(0)
    assert_like_a_cold_load(tmp_path / "stacks", model, FORMATS["fp8 by tensor"], loaded, [stacked])

    # gpt-oss keeps its stacks whole, and latent attention derives matrices from a quantised one.
    for name, form in {
        "llama": MODELOPT_CHANNELS,
        "gpt_oss": GPT_OSS,
        "deepseek_v3": FORMATS["fp8 by block"],
    }.items():
        model = versions_of(name, tmp_path / name)
        compared = assert_like_a_cold_load(tmp_path / name, model, form, loaded)
    assert any(name.endswith("W_UV") for name in compared)


def test_deltas_of_codes_and_scales_leave_what_a_cold_load_would(tmp_path):
    loaded, model = remove_kernels(), versions_of("llama", tmp_path)
    form = FORMATS["fp8 by block"]
    stepped = {name: it.clone() for name, it in model.first.items()}
    for tensor in stepped.values():
        tensor.view(torch.int16).flatten()[::101] += 1
    cold = bytes_by_name(start(tmp_path / "cold", model, form, stepped), loaded)
    llm = start(tmp_path / "hot", model, form, model.second)
    with attach(sending(model.first), llm, options=wc.Options(delta=True)) as engines:
        dense = engines.update(1)
        model.first.update(stepped)
        delta = engines.update(2)
        engines.check()
    assert not delta.dense_bytes
    assert 0 < delta.bytes_received_max < dense.bytes_received_max / 100
    assert differences(cold, bytes_by_name(llm, loaded)) == []


def test_calibrated_scales_are_kept_or_attach_says_that_they_are_unknown(tmp_path):
    loaded, model = remove_kernels(), versions_of("llama", tmp_path)
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}
    form = compressed_tensors(group("NVFP4", "nvfp4-pack-quantized"), kv_cache_scheme=cache)
    names = [f"model.layers.{at}.self_attn.{it}_scale" for at in (0, 1) for it in "kv"]
    scales = {name: torch.tensor([at + 2.0]) for at, name in enumerate(names)}
    cold = bytes_by_name(start(tmp_path / "cold", model, form, model.first, scales), loaded)
    assert cold["model.layers.1.self_attn.attn._v_scale"].view(torch.float32) == 5
    assert "model.layers.1.mlp.down_proj.alpha" in cold

    stored = quantised(model.first, form) | scales
    calibrated = {name: it for name, it in stored.items() if "input" in name and "scale" in name}
    codes = {name: it for name, it in stored.items() if name not in calibrated | scales}
    for load_format, sent, frozen in [
        ("auto", model.first, ["*.input_global_scale"]),
        ("dummy", model.first, []),
        ("dummy", codes, []),
    ]:
        llm = start(tmp_path / "hot", model, form, model.second, scales, load_format=load_format)
        with attach(sending(sent), llm, frozen=frozen) as engines:
            engines.update(1)
        assert differences(cold, bytes_by_name(llm, loaded)) == []

    llm = launch_another(save(tmp_path / "bare", model.config, form), load_format="dummy")
    with refused(llm, wc.EngineError, r"calibrated \S*input_global_scale, which no checkpoint"):
        attach(sending(model.first), llm)
    with refused(llm, wc.EngineError, r"dummy weights.*attn\.k_scale"):
        attach(sending(model.first | calibrated), llm)
    with attach(sending(model.first | calibrated | scales), llm) as engines:
        engines.update(1)
    assert differences(cold, bytes_by_name(llm, loaded)) == []


def test_a_format_that_cannot_be_made_is_refused_only_for_floats(tmp_path):
    loaded, model = remove_kernels(), versions_of("llama", tmp_path)
    form = compressed_tensors(
        group("W4A16_ASYM", "pack-quantized", r"re:.*\.0\.mlp\.down_proj$"),
        group("W8A8", "int-quantized", r"re:.*self_attn.*proj$"),
    )
    cold = bytes_by_name(start(tmp_path / "cold", model, form, model.first), loaded)
    llm = start(tmp_path / "hot", model, form, model.second)
    reason = r"0\.mlp\.down_proj\.weight in .*INT4 by group with asymmetric.*checkpoint's own"
    with refused(llm, wc.EngineError, reason):
        attach(sending(model.first), llm)

    stored, layer = quantised(model.first, form), "model.layers.0.mlp.down_proj."
    with refused(llm, wc.EngineError, r"sends \S*weight_scale beside the floats"):
        attach(
            sending(
                stored
                | {
                    name: model.first[name]
                    for name in stored
                    if "q_proj.weight" in name and name in model.first
                }
            ),
            llm,
        )

    before = bytes_by_name(llm, loaded)
    with attach(sending(model.first), llm, frozen=[f"{layer}*"]) as engines:
        engines.update(1)
    now = bytes_by_name(llm, loaded)
    assert now[f"{layer}weight_packed"].equal(before[f"{layer}weight_packed"])
    assert all(name.startswith(layer) for name in differences(now, cold))

    mixed = {name: it for name, it in model.first.items() if not name.startswith(layer)}
    mixed |= {name: it for name, it in stored.items() if name.startswith(layer)}
    for sent in (mixed, stored):
        with attach(sending(sent), llm) as engines:
            engines.update(1)
        assert differences(cold, bytes_by_name(llm, loaded)) == []

    awq = Format({"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}, None)
    llm = launch_another(save(tmp_path / "awq", model.config, awq), load_format="dummy")
    with refused(llm, wc.EngineError, "in awq, which weightcast cannot make from floats; send"):
        attach(sending(model.first), llm)
