"""A draft model is updated with its target. Neither can generate without SGLang's kernels."""

import pytest
import torch
from cold_loads import assert_equals_cold_load
from delta_net import FEW_STATES
from kernels import with_drafts
from models import rewrite, save_pair, with_noise
from servers import KEY, started
from test_models import TWO

import weightcast as wc

pytestmark = pytest.mark.slow

SPECULATION = """--speculative-num-steps 1 --speculative-eagle-topk 1
    --speculative-num-draft-tokens 2 --max-running-requests 4 --speculative-algorithm"""


def with_mtp_layer(tensors, seed):
    """Like DeepSeek-V3's checkpoint, it has copies of the embedding and the head."""
    last = {name: it for name, it in tensors.items() if name.startswith("model.layers.1.")}
    norm = tensors["model.norm.weight"]
    own = {name.removeprefix("model.layers.1."): it for name, it in last.items()} | {
        "enorm.weight": norm,
        "hnorm.weight": norm,
        "shared_head.norm.weight": norm,
        "eh_proj.weight": norm.new_zeros(128, 256),
        "embed_tokens.weight": tensors["model.embed_tokens.weight"],
        "shared_head.head.weight": tensors["lm_head.weight"],
    }
    return tensors | {f"model.layers.2.{name}": it for name, it in with_noise(own, seed).items()}


@pytest.mark.parametrize("backend", ["auto", "flashinfer_trtllm"])
def test_multi_token_prediction(tmp_path, backend):
    """SGLang takes the draft's experts out of FlashInfer's blocks before the first order."""
    pair = save_pair(tmp_path, "deepseek_v3", moe_intermediate_size=256)
    for seed, name in enumerate(("first", "second")):
        weights = with_mtp_layer(pair[seed], seed)
        rewrite(tmp_path / name / "target", weights, num_nextn_predict_layers=1)
    flags = f"{TWO} {SPECULATION} NEXTN --moe-runner-backend {backend}"
    assert_equals_cold_load(tmp_path, weights, flags, with_drafts)


def test_a_draft_with_dummy_weights_is_filled_and_must_be_sent(tmp_path):
    """Qwen3.5's draft also loads the target's embedding, which it shares."""
    _, target = save_pair(tmp_path, "qwen3_5_moe")
    last, norm = "model.language_model.layers.1.", target["model.language_model.norm.weight"]
    own = {
        name.replace(last, "layers.0."): it for name, it in target.items() if name.startswith(last)
    }
    own |= {f"{it}.weight": norm for it in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    own["fc.weight"] = norm.new_zeros(128, 256)
    weights = target | {f"mtp.{name}": it for name, it in with_noise(own, 3).items()}
    rewrite(tmp_path / "second/target", weights)
    flags = f"{FEW_STATES} {SPECULATION} NEXTN"
    assert_equals_cold_load(tmp_path, weights, flags, with_drafts, dummy=True)

    with started(tmp_path / "second/target", f"{flags} --load-format dummy", with_drafts) as server:
        engine = wc.SGLang(server.url, admin_key=KEY)
        with pytest.raises(wc.EngineError, match="dummy weights, and no update would restore"):
            wc.attach(wc.from_stream(target.items), [engine])


def test_a_draft_with_its_own_checkpoint_and_a_head_of_hot_tokens(tmp_path):
    pair = save_pair(tmp_path, "llama")
    for seed, name in enumerate(("first", "second")):
        layer = {
            key.removeprefix("model."): it
            for key, it in pair[seed].items()
            if key.startswith("model.layers.0.") and "input_layernorm" not in key
        }
        draft = with_noise(layer | {"fc.weight": torch.zeros(128, 256).bfloat16()}, seed)
        draft |= with_noise({"fc.bias": torch.zeros(128).bfloat16()}, seed)
        (folder := tmp_path / name / "draft").mkdir()
        (folder / "config.json").write_text((tmp_path / name / "target/config.json").read_text())
        rewrite(folder, draft, architectures=["LlamaForCausalLMEagle"], num_hidden_layers=1)
    torch.save([7, 3, 200, 41], tokens := tmp_path / "tokens.pt")
    weights = pair[1] | {f"draft.{name}": it for name, it in draft.items()}
    flags = f"{SPECULATION} EAGLE --speculative-token-map {tokens}"
    assert_equals_cold_load(
        tmp_path, weights, flags + " --speculative-draft-model-path {draft}", with_drafts
    )
