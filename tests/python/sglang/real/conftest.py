import pytest
from servers import started
from small_moe import attached, loads_from_disk, write


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: only `launch/test sglang_models` runs it")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The small model on two ranks. It spins while it waits, so its tests' files come last."""
    folder = tmp_path_factory.mktemp("models")
    flags = "--tp-size 2 --load-format dummy --log-requests --log-requests-level 3"
    with started(write(folder / "0", 0), flags) as server:
        with attached([server.url]) as (_, update):
            update(1)
        server.after_dummy = server.state()
        server.folder, server.from_disk = folder, loads_from_disk(server, folder, (1, 2, 0))
        yield server
