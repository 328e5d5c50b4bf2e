"""A command to run, and what came of it."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from . import ROOT

# GoogleTest's line for the end of a case. Its closing summary repeats names without a time.
CASE = re.compile(r"\[ +(OK|FAILED|SKIPPED) +\] (.+) \(\d+ ms\)$")
BEGINNING = re.compile(r"\[ RUN +\] (.+)$")
DISABLED = re.compile(r"YOU HAVE (\d+) DISABLED TEST")


class Outcome(StrEnum):
    PASSED = "passed"
    FAILED = "FAILED"
    SKIPPED = "SKIPPED"
    NOT_BUILT = "NOT BUILT"
    NOT_REACHED = "NOT REACHED"
    CUT_OFF = "CUT OFF"


@dataclass(eq=False)
class Job:
    name: str
    log: str
    command: list[str]
    folder: Path = ROOT
    variables: dict[str, str] = field(default_factory=dict)
    ranks: int = 0  # how much of the machine it takes
    limit: float = math.inf  # in seconds
    silence_limit: float = math.inf
    needs: list["Job"] = field(default_factory=list)  # these must have passed
    shown: bool = False  # its output goes to the terminal too

    outcome: Outcome = Outcome.NOT_REACHED
    reason: str = ""
    seconds: float | None = None
    cases: Counter[str] = field(default_factory=Counter)
    open_cases: list[str] = field(default_factory=list)

    def rule_out(self, outcome: Outcome, reason: str) -> None:
        self.outcome, self.reason = outcome, reason

    def read(self, line: str) -> None:
        if begun := BEGINNING.search(line):
            self.open_cases.append(begun[1])
        elif ended := CASE.search(line):
            self.cases[ended[1]] += 1
            name = ended[2].partition(", where ")[0]
            self.open_cases = [case for case in self.open_cases if case != name]
        elif disabled := DISABLED.search(line):
            self.cases["SKIPPED"] += int(disabled[1])
        elif "Running 0 tests from" in line:
            self.cases["SKIPPED"] += 1

    def judge(self, status: int) -> None:
        if status != 0:
            self.rule_out(Outcome.FAILED, f"exit status {status}")
        elif self.cases["FAILED"] or self.open_cases:
            self.rule_out(Outcome.FAILED, "exit status 0")
        else:
            self.outcome = Outcome.SKIPPED if self.cases["SKIPPED"] else Outcome.PASSED

    def notes(self) -> str:
        words = {"OK": "passed", "FAILED": "failed", "SKIPPED": "skipped"}
        counts = [f"{self.cases[mark]} {word}" for mark, word in words.items() if self.cases[mark]]
        unfinished = f"ended in {self.open_cases[0]}" if self.open_cases else ""
        return "; ".join(filter(None, [", ".join(counts), self.reason, unfinished]))
