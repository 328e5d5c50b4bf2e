def pytest_configure(config):
    for noise in ("ignore:::megatron.*", "ignore:`torch.distributed"):
        config.addinivalue_line("filterwarnings", noise)
