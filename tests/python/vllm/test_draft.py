"""A real vLLM's draft model is updated with its target, and then drafts as after a cold load."""

import json
import multiprocessing
import os

import pytest
import torch
from architectures import save
from in_process import PROMPT, SIZES, attach, launch, refused, saved, sending, tiny
from ranks import DEADLINE
from safetensors.torch import load_file, save_file

import weightcast as wc

FORKED = True
HIDDEN = SIZES["hidden_size"]
MTP = {"method": "mtp", "num_speculative_tokens": 1}


def start(folder, draft, **settings):
    """Several workers are forks of this process, which spares them the import of vLLM."""
    from vllm.model_executor.models import registry
    from vllm.v1.executor import multiproc_executor

    os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
    registry._run_in_subprocess = lambda inspect: inspect()
    multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")
    if (folder / "draft").exists():
        draft = draft | {"model": str(folder / "draft")}
    return launch(folder, speculative_config=draft, **settings)


def record_drafts(worker):
    """Keeps the states from which the draft model takes its tokens."""
    worker.states = []
    if (draft := worker.get_draft_model()) is not None:
        compute = type(draft).compute_logits

        def compute_logits(states, *args, **kwargs):
            logits = compute(draft, states, *args, **kwargs)
            worker.states.append(logits.flatten().tolist())
            return logits

        draft.compute_logits = compute_logits


def behaviour(llm):
    """The target's tokens, and the draft's logits at every step on every worker."""
    from vllm import SamplingParams

    llm.collective_rpc(record_drafts)
    sampling = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, detokenize=False)
    [output] = llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)
    logits = llm.collective_rpc(lambda worker: worker.states)
    assert logits[-1]
    return [list(output.outputs[0].token_ids), logits]


def cold(folder, draft, **settings):
    """The behaviour of a server that is started from the folder, in a process of its own."""

    def serve():
        llm = start(folder, draft, **settings)
        try:
            (folder / "cold.json").write_text(json.dumps(behaviour(llm)))
        finally:
            llm.llm_engine.engine_core.shutdown()

    process = multiprocessing.get_context("fork").Process(target=serve)
    process.start()
    process.join(DEADLINE / 2)
    process.kill()
    assert process.exitcode == 0, "the cold server failed; see its output"
    return json.loads((folder / "cold.json").read_text())


def noise(*shape):
    return (0.1 * torch.randn(shape) + (len(shape) == 1)).bfloat16()


def rewrite(folder, tensors, **fields):
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))
    return tensors


def save_with_mtp(folder, model_type, seed, count=1):
    """transformers builds no such layers, so each is made from the shapes of the model's last."""
    model = save(folder, model_type, seed)
    tensors = load_file(folder / "model.safetensors")
    vocabulary, layers = model.config.vocab_size, model.config.num_hidden_layers
    last = f"model.layers.{layers - 1}."
    block = {name[len(last) :]: it.shape for name, it in tensors.items() if name.startswith(last)}
    block |= {f"{norm}.weight": (HIDDEN,) for norm in ("enorm", "hnorm", "shared_head.norm")}
    block["eh_proj.weight"] = (HIDDEN, 2 * HIDDEN)
    # These differ from the target's, which vLLM puts in their place.
    block["shared_head.head.weight"] = (vocabulary, HIDDEN)
    shapes = {f"model.layers.{layers}.embed_tokens.weight": (vocabulary, HIDDEN)} | {
        f"model.layers.{layers + at}.{name}": shape
        for at in range(count)
        for name, shape in block.items()
    }
    own = {name: noise(*shape) for name, shape in shapes.items()}
    rewrite(folder, tensors | own, num_nextn_predict_layers=count, topk_method="noaux_tc")
    return tensors, own


def save_with_eagle3(folder, seed):
    """With a smaller vocabulary, and the masked state without which its loader raises."""
    target = tiny("llama", seed, torch.bfloat16, num_hidden_layers=3)
    layer = tiny("llama", seed, torch.bfloat16, num_hidden_layers=1)
    saved(target, folder)
    saved(layer, folder / "draft")
    shapes = {name: it.shape for name, it in layer.model.layers[0].state_dict().items()}
    for name in (f"self_attn.{it}_proj.weight" for it in "qkv"):
        shapes[name] = (shapes[name][0], 2 * HIDDEN)
    shapes["hidden_norm.weight"] = (HIDDEN,)
    shapes = {f"midlayer.{name}": shape for name, shape in shapes.items()}
    shapes |= {"fc.weight": (HIDDEN, 3 * HIDDEN), "mask_hidden": (1, 3 * HIDDEN)}
    shapes |= {"norm.weight": (HIDDEN,), "lm_head.weight": (128, HIDDEN)}
    own = {name: noise(*shape) for name, shape in shapes.items()}
    own["d2t"] = torch.randint(100, [128]).sort().values
    fields = {"architectures": ["Eagle3LlamaForCausalLM"], "draft_vocab_size": 128}
    fields |= {"eagle_aux_hidden_state_layer_ids": [0, 1, 2], "ptd_token_id": 5}
    rewrite(folder / "draft", own, **fields)
    return target.state_dict(), prefixed(own)


def prefixed(tensors):
    return {f"draft.{name}": tensor for name, tensor in tensors.items()}


def update(llm, tensors):
    with attach(sending(tensors), llm) as engines:
        engines.update(1)
        engines.check()
    return behaviour(llm)


def test_multi_token_prediction_may_start_with_dummy_weights(tmp_path):
    """Its two layers share one head with the target, so vLLM's loader knows only the first's."""
    target, own = save_with_mtp(tmp_path, "glm4_moe", seed=1, count=2)
    draft = MTP | {"num_speculative_tokens": 2}
    expected = cold(tmp_path, draft)
    llm = start(tmp_path, draft, load_format="dummy")
    with refused(llm, wc.EngineError, "draft model was started with dummy.*send them"):
        attach(sending(target), llm)
    assert update(llm, target | own) == expected


@pytest.mark.slow
def test_multi_token_prediction_on_two_workers_is_updated_only_if_it_is_sent(tmp_path):
    settings = {"distributed_executor_backend": "mp", "tensor_parallel_size": 2}
    save_with_mtp(tmp_path / "initial", "deepseek_v3", seed=0)
    target, own = save_with_mtp(tmp_path / "trained", "deepseek_v3", seed=1)
    expected = cold(tmp_path / "trained", MTP, **settings)
    llm = start(tmp_path / "initial", MTP, **settings)
    try:
        tokens, logits = update(llm, target)
        assert tokens == expected[0]
        assert logits != expected[1]
        assert update(llm, target | own) == expected
    finally:
        llm.llm_engine.engine_core.shutdown()


def test_a_draft_whose_loader_demands_all_tensors_and_derives_a_state(tmp_path):
    draft = {"method": "eagle3", "num_speculative_tokens": 2, "parallel_drafting": True}
    initial, _ = save_with_eagle3(tmp_path / "initial", seed=0)
    target, own = save_with_eagle3(tmp_path / "trained", seed=1)
    expected = cold(tmp_path / "trained", draft)
    llm = start(tmp_path / "initial", draft)
    before = behaviour(llm)
    assert update(llm, initial) == before != expected

    embedding = {"draft.embed_tokens.weight": noise(SIZES["vocab_size"], HIDDEN)}
    with refused(llm, wc.EngineError, "draft model's embed_tokens, but the server uses the target"):
        attach(sending(target | own | embedding), llm)
    assert update(llm, target | own) == expected


def test_a_stand_alone_draft(tmp_path):
    def save_both(folder, seed):
        target, own = (tiny("llama", seed + it, torch.bfloat16) for it in (0, 10))
        saved(target, folder)
        saved(own, folder / "draft")
        return target.state_dict() | prefixed(own.state_dict())

    draft = {"method": "draft_model", "num_speculative_tokens": 2}
    save_both(tmp_path / "initial", seed=0)
    tensors = save_both(tmp_path / "trained", seed=1)
    expected = cold(tmp_path / "trained", draft)
    llm = start(tmp_path / "initial", draft)
    half = {
        name: it
        for name, it in tensors.items()
        if name != "draft.model.layers.0.mlp.up_proj.weight"
    }
    with refused(llm, wc.EngineError, r"never writes draft\.model\.layers\.0\.mlp\.gate_up_proj"):
        attach(sending(half), llm)
    assert update(llm, tensors) == expected
