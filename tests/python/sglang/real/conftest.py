def pytest_configure(config):
    config.addinivalue_line("markers", "slow: only `launch/test sglang_models` runs it")
