import gc
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "engines"))  # for the stand-in of vLLM


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: only `launch/test push_launchers` runs it")


def pytest_sessionfinish():
    gc.freeze()  # Searching all of torch's objects for cycles at the exit would take a second.
