import contextlib

import pytest
from stand_in import StandIn


@pytest.fixture
def serve():
    """Starts stand-ins, which end with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(
            contextlib.closing(StandIn(*args, **kwargs))
        )
