"""Real servers of many kinds hold, after an update, what a cold load gives them."""

import pytest
import torch
from cold_loads import assert_equals_cold_load, with_image
from delta_net import FEW_STATES, with_delta_net
from kernels import with_absorbed_attention, with_memory_saver
from models import save, save_pair
from servers import FORKS, KEY, PROMPT, started

import weightcast as wc

pytestmark = pytest.mark.slow

TWO = "--tp-size 2"


def with_stand_ins():
    with_absorbed_attention()
    with_delta_net()


# Without a request, the server cannot generate on a CPU that lacks SGLang's compiled kernels.
@pytest.mark.parametrize(
    ("model_type", "flags", "request_"),
    [
        ("deepseek_v3", TWO, {}),
        ("gemma3_text", TWO, {}),
        ("glm4_moe", TWO, {}),
        ("qwen3_vl", TWO, with_image()),
        ("gpt_oss", f"{TWO} --attention-backend intel_amx", None),
        ("qwen3_next", f"{TWO} {FEW_STATES}", {}),
        ("qwen3_5_moe", f"{TWO} {FEW_STATES}", {}),
        ("qwen3_moe", "--pp-size 2", {}),
        ("qwen3_moe", f"{TWO} --ep-size 2", None),
        ("qwen3_moe", f"{TWO} --attn-dp-size 2", None),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_two_workers_take_their_shards(tmp_path, model_type, flags, request_):
    _, weights = save_pair(tmp_path, model_type)
    ratio = assert_equals_cold_load(tmp_path, weights, flags, with_stand_ins, request_)
    print(f"a worker received {ratio:.3f} times the bytes that it holds")
    assert ratio <= 1.1


def test_the_stand_ins_for_the_delta_net_score_as_transformers_does(tmp_path):
    save(tmp_path, "qwen3_5_moe", 1)
    with started(tmp_path, FEW_STATES, with_delta_net) as server:
        scores, tokens, _ = zip(
            *server.generate()["meta_info"]["output_token_logprobs"], strict=True
        )
    with FORKS.Pool(1) as pool:
        expected = pool.apply(transformers_scores, (tmp_path, tokens))
    assert scores == pytest.approx(expected, abs=0.05)


@torch.no_grad()
def transformers_scores(folder, tokens):
    import transformers

    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    logits = model(torch.tensor([[*PROMPT, *tokens]])).logits[0, len(PROMPT) - 1 : -1]
    return logits.log_softmax(-1)[range(len(tokens)), tokens].tolist()


def test_a_shard_that_is_all_padding_comes_back_after_a_release(tmp_path):
    """The vocabulary is padded to 64, and so the second worker has none of it."""
    _, weights = save_pair(tmp_path, "qwen3_moe", vocab_size=30)
    trainer = wc.Trainer(shards=[wc.Shard.whole(*it) for it in weights.items()])
    flags = f"{TWO} --enable-memory-saver"
    with started(tmp_path / "second/target", flags, with_memory_saver) as server:
        cold = server.state(input_ids=[5, 17, 29])
        with wc.attach(trainer, [wc.SGLang(server.url, admin_key=KEY)]) as attachment:
            server.ask("/release_memory_occupation")
            server.ask("/resume_memory_occupation")
            attachment.update(1, resume=False)
            attachment.resume()
        assert server.state(input_ids=[5, 17, 29]) == cold
