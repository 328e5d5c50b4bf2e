"""The parts of launch/test-gpu. They use the standard library alone, apart from run_pytest.py."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]


class RefusalError(Exception):
    """The command cannot go on. The text names the cause and says what to do."""


def say(text: str) -> None:
    print(f"test-gpu: {text}", file=sys.stderr, flush=True)
