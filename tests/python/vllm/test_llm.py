"""A `vllm.LLM` in the trainer's process, with a tiny GPT-2, whose loader transposes."""

import pytest
import torch
from in_process import attach, launch, sending
from transformers import GPT2Config, GPT2LMHeadModel

import weightcast as wc

PROMPT = list(range(3, 203))  # longer than a block of the prefix cache
TOKENS = 12
FORKED = True


@torch.no_grad()
def train(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.copy_(0.2 * torch.randn(parameter.shape, generator=generator))


def test_dummy_weights_become_the_trainers_model(tmp_path):
    from vllm import SamplingParams

    sizes = {"vocab_size": 300, "n_embd": 128, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)).eval()
    model.save_pretrained(tmp_path)
    trainer = wc.from_module(model)
    llm = launch(tmp_path, load_format="dummy", dtype="float32")

    @torch.no_grad()
    def error():
        """How far the log-probabilities of vLLM's tokens are from those that the trainer gives."""
        sampling = SamplingParams(temperature=0, max_tokens=TOKENS, logprobs=0, detokenize=False)
        [output] = llm.generate({"prompt_token_ids": PROMPT}, sampling)[0].outputs
        tokens = list(output.token_ids)
        found = [step[token].logprob for step, token in zip(output.logprobs, tokens, strict=True)]
        scores = model(torch.tensor([PROMPT + tokens])).logits[0, -TOKENS - 1 : -1].log_softmax(-1)
        return (scores[range(TOKENS), tokens] - torch.tensor(found)).abs().max()

    with attach(trainer, llm) as engines:
        for version in (1, 2):
            train(model, seed=version)
            assert error() > 0.1
            engines.update(version)
            assert error() < 1e-4
        engines.check()
    assert llm.get_weight_version() == "2"

    shards = [it for it in trainer.get_shards() if "ln_f.bias" not in it.name]
    with pytest.raises(wc.EngineError, match=r"never writes transformer\.ln_f\.bias"):
        attach(wc.Trainer(shards=shards), llm)

    wrapped = {f"module.{it.name}": it.view for it in trainer.get_shards()}
    with pytest.raises(wc.EngineError, match=r"the prefix `module\.`"):
        attach(sending(wrapped), llm)
