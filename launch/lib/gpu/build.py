"""What a build folder holds: CTest's tests, and the programs and libraries that Ninja links."""

import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import RefusalError


@dataclass(frozen=True)
class Test:
    name: str
    command: list[str]  # empty if CTest cannot find the program
    properties: dict[str, Any]

    def values(self, name: str) -> list[str]:
        """Gives a property that is a list."""
        return list(self.properties.get(name, []))


def ask(*command: str | Path) -> str:
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    if answer.returncode != 0:
        raise RefusalError(f"'{' '.join(map(str, command))}' failed: {answer.stderr.strip()}")
    return answer.stdout


def list_tests(build: Path) -> list[Test]:
    listing = json.loads(ask("ctest", "--test-dir", build, "--show-only=json-v1"))
    return [
        Test(
            test["name"],
            test.get("command", []),
            {entry["name"]: entry["value"] for entry in test.get("properties", [])},
        )
        for test in listing["tests"]
    ]


def linked_files(build: Path) -> list[Path]:
    """Gives every program and shared library that the build could make."""
    targets = ask("ninja", "-C", build, "-t", "targets", "all")
    pattern = r"^(.+): \w+_(?:EXECUTABLE|SHARED_LIBRARY|MODULE_LIBRARY)_LINKER"
    return [build / name for name in re.findall(pattern, targets, re.MULTILINE)]


def remove_outdated(build: Path) -> None:
    """After a build that failed, no test may pass on a program that an earlier one left."""
    for file in filter(Path.exists, linked_files(build)):
        dry_run = ["ninja", "-C", str(build), "-n", str(file.relative_to(build))]
        if b"no work to do" not in subprocess.run(dry_run, capture_output=True, check=False).stdout:
            file.unlink()
