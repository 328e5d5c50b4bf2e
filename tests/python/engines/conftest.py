"""Fixtures for tests of a fleet that changes."""

import contextlib
import dataclasses

import pytest
from driving import (
    SPARING,
)
from stand_in import served


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr("weightcast._engines._member._FIRST_DELAY", 0.02)
    monkeypatch.setattr("weightcast._engines._roster._WATCH_SECONDS", 0.01)


@pytest.fixture
def url():
    with contextlib.ExitStack() as stack:
        yield lambda engine: stack.enter_context(served(engine))


@pytest.fixture(params=["in_place", "staged"])
def options(request):
    return dataclasses.replace(SPARING, mode=request.param)
