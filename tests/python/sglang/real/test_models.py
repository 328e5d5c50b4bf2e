"""Real servers of many kinds hold, after an update, what a cold load gives them."""

import pytest
from cold_loads import assert_equals_cold_load, with_image
from kernels import with_absorbed_attention
from models import save_pair

pytestmark = pytest.mark.slow

TWO = "--tp-size 2"
FEW_STATES = "--disable-radix-cache --max-mamba-cache-size 8 --max-running-requests 4"


# Without a request, the server cannot generate on a CPU that lacks SGLang's compiled kernels.
@pytest.mark.parametrize(
    ("model_type", "flags", "request_"),
    [
        ("deepseek_v3", TWO, {}),
        ("gemma3_text", TWO, {}),
        ("glm4_moe", TWO, {}),
        ("qwen3_vl", TWO, with_image()),
        ("gpt_oss", f"{TWO} --attention-backend intel_amx", None),
        ("qwen3_next", f"{TWO} {FEW_STATES}", None),
        ("qwen3_5_moe", f"{TWO} {FEW_STATES}", None),
        ("qwen3_moe", "--pp-size 2", {}),
        ("qwen3_moe", f"{TWO} --ep-size 2", None),
        ("qwen3_moe", f"{TWO} --attn-dp-size 2", None),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_two_workers_take_their_shards(tmp_path, model_type, flags, request_):
    _, weights = save_pair(tmp_path, model_type)
    ratio = assert_equals_cold_load(tmp_path, weights, flags, with_absorbed_attention, request_)
    print(f"a worker received {ratio:.3f} times the bytes that it holds")
    assert ratio <= 1.1
