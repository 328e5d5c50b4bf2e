"""The fixtures import Megatron late, so that its warnings are filtered by then."""

import pytest
import torch


def pytest_configure(config):
    for noise in ("ignore:::megatron.*", "ignore:`torch.distributed"):
        config.addinivalue_line("filterwarnings", noise)


@pytest.fixture(scope="module")
def process_group():
    from megatron.core import parallel_state

    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    parallel_state.destroy_model_parallel()
    torch.distributed.destroy_process_group()


@pytest.fixture
def model(process_group):
    from one_rank import build

    return build()
