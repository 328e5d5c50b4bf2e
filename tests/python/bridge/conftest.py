import os

os.environ["OMP_NUM_THREADS"] = "1"  # Ranks are forks, and OpenMP's threads would not survive that.
os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_configure(config):
    for noise in ("ignore:::megatron.*", "ignore:`torch.distributed", "ignore:.*use of fork"):
        config.addinivalue_line("filterwarnings", noise)
