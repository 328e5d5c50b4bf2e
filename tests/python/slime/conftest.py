import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "sglang" / "real"))


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: only `launch/test slime_formats` runs it")


@pytest.fixture(scope="session")
def start_actor():
    import actors

    with actors.launcher() as start:
        yield start


@pytest.fixture(scope="session")
def base(start_actor, tmp_path_factory):
    """slime's `--hf-checkpoint`, with a vision tower. Megatron is imported meanwhile."""
    import models

    folder = tmp_path_factory.mktemp("base")
    config = models.CONFIGS["qwen3_5_moe"]
    # With these sizes, each of two workers holds some positions, and whole blocks of FP8.
    vision = config["vision_config"] | {"num_position_embeddings": 64}
    text = config["text_config"] | {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    models.save(folder, "qwen3_5_moe", 1, vision_config=vision, text_config=text)
    return folder
