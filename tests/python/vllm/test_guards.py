"""A real vLLM computes the trainer's model, or refuses before it is paused."""

import json
from fnmatch import fnmatch

import pytest
import torch
from architectures import save
from in_process import (
    attach,
    distance,
    launch,
    launch_another,
    refused,
    saved,
    scores,
    sending,
    tiny,
    train,
    worker_of,
)
from safetensors.torch import save_file
from vllm_servers import SETTINGS
from without_kernels import remove_attention_kernel

import weightcast as wc

FORKED = True
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
CLOSE = 1e-3  # in float32


def attach_frozen(model, llm, *frozen):
    return attach(wc.from_module(model), llm, frozen=frozen)


def launch_sleeper(folder, **settings):
    """The CPU's worker ignores sleeps. A stand-in for a GPU's zeroes what vLLM would not save."""
    from vllm.v1.worker.cpu_worker import CPUWorker

    def sleep(worker, level=1):
        patterns = worker.model_config.sleep_preserve_parameter_names
        for name, parameter in worker._get_sleep_parameters(worker.get_model()).items():
            if level == 2 and not any(fnmatch(name, it) for it in patterns):
                parameter.data.zero_()

    CPUWorker.sleep = sleep
    llm = launch(folder, **settings)
    worker_of(llm).model_config.enable_sleep_mode = True
    return llm


def nap(llm, level):
    llm.sleep(level)
    llm.wake_up()


def test_dummy_weights_are_never_frozen(tmp_path):
    model = tiny("llama")
    llm = launch(saved(model, tmp_path), load_format="dummy", dtype="float32")
    # The second is a part of a fused matrix, which the CPU keeps in a handle.
    for frozen, named in [(EMBEDDING, EMBEDDING), ("*.1.self_attn.k_proj.weight", "1.self_attn")]:
        with refused(llm, wc.EngineError, f"dummy weights.*restore .*{named}"):
            attach_frozen(model, llm, frozen)

    with attach(wc.from_module(model), llm) as engines:
        engines.update(1)
    with refused(llm, wc.EngineError, f"earlier trainer has written {EMBEDDING}"):
        attach_frozen(model, llm, EMBEDDING)
    assert distance(llm, model) < CLOSE


def test_buffers_that_dummy_weights_scramble_must_be_sent(tmp_path):
    model = tiny("apertus", dtype=torch.bfloat16)
    llm = launch(saved(model, tmp_path), load_format="dummy")
    with refused(llm, wc.EngineError, r"dummy weights.*act_fn\.beta"):
        attach(sending({name: it.data for name, it in model.named_parameters()}), llm)
    with attach(wc.from_module(model), llm) as engines:
        engines.update(1)
    served = worker_of(llm).get_model()
    assert served.get_buffer("model.layers.1.mlp.act_fn.beta") == 0.5


def test_a_draft_model_with_dummy_weights_is_refused(tmp_path):
    model = tiny("llama")
    draft = {
        "model": str(saved(model, tmp_path)),
        "num_speculative_tokens": 1,
        "draft_load_config": {"load_format": "auto"},  # which vLLM ignores for this kind
    }
    llm = launch(tmp_path, load_format="dummy", speculative_config=draft)
    with refused(llm, wc.EngineError, "draft model was started with dummy"):
        attach(wc.from_module(model), llm)


def test_sleeps_and_reloads(tmp_path):
    model = tiny("llama")
    draft = {"model": str(saved(model, tmp_path)), "num_speculative_tokens": 1}
    llm = launch_sleeper(tmp_path, dtype="float32", speculative_config=draft)
    nap(llm, 2)
    with refused(llm, wc.EngineError, f"level-2 sleep.*restore {EMBEDDING}"):
        attach_frozen(model, llm, EMBEDDING)

    with attach(wc.from_module(model), llm) as engines:
        engines.update(0)
    llm.collective_rpc("reload_weights")  # which undoes that trainer's writes too
    with attach_frozen(model, llm, EMBEDDING) as engines:
        engines.update(1)
        nap(llm, 1)
        engines.update(2, only=[NORM])

        llm.sleep(2)
        llm.wake_up(["weights"])
        with refused(llm, wc.EngineError, "level-2 sleep.*full update"):
            engines.update(3, only=[NORM], resume=False)
        with refused(llm, wc.EngineError, "resume: a level-2 sleep"):
            engines.resume()
        engines.update(3, resume=False)
        assert llm.llm_engine.is_sleeping()
        engines.resume()
        assert not llm.llm_engine.is_sleeping()
        assert distance(llm, model) < CLOSE  # so the frozen embedding was saved
        assert worker_of(llm).get_draft_model().get_parameter(NORM).equal(model.get_parameter(NORM))

        # The CPU keeps this matrix in a handle, where no sample sees it.
        name = "model.layers.0.mlp.down_proj.weight"
        llm.collective_rpc("reload_weights", args=([(name, torch.zeros(128, 128))],))
        with refused(llm, wc.EngineError, "something else has loaded.*full update"):
            engines.update(4, only=[NORM])

        llm.collective_rpc("reset_weights")
        with refused(llm, wc.EngineError, f"were reset.*restore {EMBEDDING}"):
            engines.update(4)


def quantise(model):
    """compressed-tensors' INT8 checkpoint, with a scale for each row."""
    tensors = {name: it.clone() for name, it in model.state_dict().items()}
    for name in [it for it in tensors if it.endswith("_proj.weight")]:
        scale = tensors[name].abs().amax(1, keepdim=True) / 127
        codes = (tensors[name].float() / scale).round().clamp(-127, 127)
        tensors[name], tensors[f"{name}_scale"] = codes.to(torch.int8), scale
    return tensors


def save_quantised(model, folder):
    save_file(quantise(model), saved(model, folder) / "model.safetensors")
    return declare_quantised(folder, "int", ignore=["lm_head"])


def declare_quantised(folder, kind, **more):
    form = {"num_bits": 8, "type": kind, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": form | {"strategy": "channel", "dynamic": False},
        "input_activations": form | {"strategy": "token", "dynamic": True},
    }
    scheme = {
        "quant_method": "compressed-tensors",
        "format": f"{kind}-quantized",
        "config_groups": {"all": group},
        **more,
    }
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": scheme}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_a_server_that_quantises_for_itself_takes_floats(tmp_path):
    """The CPU's build lacks the operator that makes FP8, so this has a stand-in for it."""
    from vllm import _custom_ops

    def to_fp8(weight, scale, **_):
        return (weight / scale).to(torch.float8_e4m3fn), scale

    def held():
        return [it.float() for it in worker_of(llm).get_model().parameters()]

    _custom_ops.scaled_fp8_quant = to_fp8
    model = tiny("llama", dtype=torch.bfloat16)
    tensors = {name: it.clone() for name, it in model.state_dict().items()}
    llm = launch(saved(model, tmp_path), quantization="fp8_per_tensor")
    matrix = worker_of(llm).get_model().get_parameter("model.layers.0.mlp.down_proj.weight")
    assert matrix.dtype == torch.float8_e4m3fn
    cold, codes = held(), matrix.float()
    for trainer, is_cold in [(wc.from_module(train(model)), False), (sending(tensors), True)]:
        with attach(trainer, llm) as engines:
            engines.update(1)
        assert matrix.float().equal(codes) == is_cold
    assert all(map(torch.equal, held(), cold))


def test_a_compressed_tensors_server_may_leave_every_layer_unquantised(tmp_path):
    """Its attention has scales that no checkpoint holds. FP8 matrices would need AMX."""
    model = tiny("llama", dtype=torch.bfloat16)
    matrices = [name for name, it in model.named_modules() if isinstance(it, torch.nn.Linear)]
    llm = launch(declare_quantised(saved(model, tmp_path), "float", ignore=matrices))
    with attach(wc.from_module(train(model)), llm) as engines:
        engines.update(1)
    assert distance(llm, model) < 0.2


def test_calibrated_cache_scales_that_dummy_weights_lack_must_be_sent(tmp_path):
    remove_attention_kernel()
    model = tiny("llama", dtype=torch.bfloat16)
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}
    declare_quantised(saved(model, tmp_path), "int", ignore=["lm_head"], kv_cache_scheme=cache)
    llm = launch(tmp_path, load_format="dummy")
    with refused(llm, wc.EngineError, r"dummy weights.*attn\.k_scale"):
        attach(sending(quantise(model)), llm)

    names = [f"model.layers.{layer}.self_attn.{it}_scale" for layer in (0, 1) for it in "kv"]
    with attach(sending(quantise(model) | dict.fromkeys(names, torch.ones(1) / 4)), llm) as engines:
        engines.update(1)
    attention = worker_of(llm).get_model().get_submodule("model.layers.1.self_attn.attn")
    assert (attention._k_scale, attention._v_scale, attention._q_scale) == (0.25, 0.25, 1)


def test_the_cache_scales_of_a_quantised_server_with_dummy_weights_are_true(tmp_path):
    model = tiny("llama", dtype=torch.bfloat16)
    cold = scores(launch_another(save_quantised(model, tmp_path)))
    llm = launch_another(tmp_path, load_format="dummy")
    with attach(sending(quantise(model)), llm) as engines:
        engines.update(1)
    attention = worker_of(llm).get_model().get_submodule("model.layers.1.self_attn.attn")
    assert attention._k_scale == attention._v_scale == attention._q_scale_float == 1
    assert scores(llm).equal(cold)


def test_float32_arrives_unrounded_and_images_are_normalised_despite_dummy_weights(tmp_path):
    model = save(tmp_path, "qwen3_5", dtype=torch.float32)
    settings = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 1, "video": 0}}
    llm = launch(tmp_path, load_format="dummy", skip_mm_profiling=True, **settings)
    with attach(wc.from_module(model, dtype=torch.bfloat16), llm) as engines:
        engines.update(1)
    served = worker_of(llm).get_model()
    # No checkpoint holds these buffers.
    assert served.visual.input_norm.weight.tolist() == pytest.approx([4 / 255] * 3)
    assert served.visual.input_norm.bias.tolist() == [-2] * 3
    decay = "layers.0.linear_attn.A_log"
    own = model.model.language_model.get_parameter(decay)
    assert served.language_model.model.get_parameter(decay).equal(own)


@pytest.mark.parametrize(
    ("model_type", "stores_head"), [("llama", True), ("granite", False), ("cohere", False)]
)
def test_tied_tensors_must_be_equal(tmp_path, model_type, stores_head):
    """vLLM unties the first while it loads, and then ties it again. The last has no head."""
    model = tiny(model_type, dtype=torch.bfloat16, tie_word_embeddings=True)
    tensors = {name: it.clone() for name, it in model.state_dict().items()}
    saved(model, tmp_path)
    if stores_head:
        save_file(tensors, tmp_path / "model.safetensors")
    llm = launch(tmp_path)
    cold = scores(llm)
    with attach(wc.from_module(train(model)), llm) as engines:
        engines.update(1)
    assert not scores(llm).equal(cold)

    with attach(sending(tensors), llm) as engines:
        engines.update(2)
        engines.check()
        tensors[HEAD][-1, -1] += 1
        with refused(llm, wc.WeightsError, HEAD):
            engines.update(3)
    assert scores(llm).equal(cold)


def test_another_config_other_names_and_offloading_are_refused(tmp_path):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
    model, other = tiny("llama"), tiny("llama", **rope)
    llm = launch(saved(model, tmp_path), dtype="float32", hf_overrides=rope)
    with refused(llm, wc.PlanError, r"rope_theta \(10000.0 in the trainer, 50.0 in the engine"):
        attach(wc.from_module(model), llm)
    attach(wc.from_module(model), llm, config_differences=["rope_theta"]).close()
    with attach(wc.from_module(train(other)), llm) as engines:
        engines.update(1)
    assert distance(llm, other) < CLOSE

    tensors = other.state_dict()
    lora = {
        f"base_model.model.{name}".replace("q_proj", "q_proj.base_layer"): tensor
        for name, tensor in tensors.items()
    }
    lora["base_model.model.model.layers.0.self_attn.q_proj.lora_A.default.weight"] = torch.ones(2)
    for offer, cause in [
        (lora, "LoRA adapter.*merge"),
        ({f"module.{name}": it for name, it in tensors.items()}, r"prefix `module\.`"),
        ({name.replace(".mlp", "._orig_mod.mlp"): it for name, it in tensors.items()}, "_orig_mod"),
        ({name: it for name, it in tensors.items() if name != HEAD}, "tie_word_embeddings"),
    ]:
        with refused(llm, wc.EngineError, cause) as caught:
            attach(sending(offer), llm)
        assert "frozen" not in str(caught.value)
        assert len(str(caught.value)) < 450

    # The offloader itself needs a GPU.
    worker_of(llm).vllm_config.offload_config.prefetch.offload_group_size = 2
    with refused(llm, wc.EngineError, "--offload-group-size"):
        attach(wc.from_module(other), llm)


def test_fields_that_vllm_overwrites_may_differ_where_no_position_reaches_them(tmp_path):
    """Llama 4's fields stand in a Llama's config, with the value that vLLM would give them."""
    length = SETTINGS["max_model_len"]
    model = tiny("llama", sliding_window=length, attn_temperature_tuning=False)
    llm = launch(saved(model, tmp_path), disable_sliding_window=True)

    def trainer(**fields):
        config = model.config.to_dict() | {"attn_temperature_tuning": True, "floor_scale": length}
        return wc.from_stream(model.state_dict().items, config=config | fields)

    attach(trainer(), llm).close()
    for field, named in [("sliding_window",) * 2, ("floor_scale", "attn_temperature_tuning")]:
        with refused(llm, wc.PlanError, f"differ in {named}"):
            attach(trainer(**{field: length - 1}), llm)


def test_nans_and_overflows_never_reach_the_server(tmp_path):
    model, name = tiny("llama"), "model.layers.1.mlp.down_proj.weight"
    llm = launch(saved(model, tmp_path), dtype="float16")
    with attach(wc.from_module(model), llm) as engines:
        engines.update(1)
        before = scores(llm)
        train(model)
        for value in (torch.nan, 1e5):
            model.get_parameter(name).data[-1, -1] = value
            with refused(llm, wc.WeightsError, name):
                engines.update(2)
            assert scores(llm).equal(before)
        model.get_parameter(name).data[-1, -1] = 0
        engines.update(2)
        with refused(llm, wc.PlanError, None):
            engines.update(3, only=[])

    tensors = {name: it.clone() for name, it in model.state_dict().items()}
    with attach(wc.from_stream(tensors.items), llm) as engines:
        tensors[HEAD][-1, -1] = torch.nan
        with refused(llm, wc.WeightsError, HEAD):
            engines.update(3)
    assert distance(llm, model) < 0.1


def test_a_model_whose_weight_loaders_are_partials(tmp_path):
    """vLLM's CPU build makes MiniMax-M2, but cannot generate with it."""
    model = tiny("minimax_m2", head_dim=32, num_local_experts=4)
    model.config.update({"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True})
    llm = launch(saved(model, tmp_path), load_format="dummy")
    with attach(wc.from_module(model), llm) as engines:
        engines.update(1)
    name = "model.layers.1.self_attn.k_norm.weight"
    served = worker_of(llm).get_model().get_parameter(name)
    assert served.equal(model.get_parameter(name).bfloat16())
