"""What the benchmark finds, and the tables that show it.

Targets are for developers, so the terminal shows them and a page does not.
"""

import io
import math
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from bench.table import print_table

MIB = 1 << 20
TITLES = ("Work", "Figure", "Details")
MARKER = "<!-- written by launch/benchmark -->"
PEERS_MARKER = "<!-- written by launch/benchmark: peers -->"
SCALE_MARKER = "<!-- written by launch/benchmark: scale -->"
SERVERS_MARKER = "<!-- written by launch/benchmark: servers -->"


@dataclass(frozen=True)
class Times:
    """The seconds of each step."""

    each: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.each)

    def __str__(self) -> str:
        return f"{self.median:.3g} s ({min(self.each):.3g}-{max(self.each):.3g})"


@dataclass(frozen=True)
class Figure:
    work: str
    value: float
    unit: str
    evidence: object
    at_most: float = math.inf
    at_least: float = 0
    bar: str | None = None
    """Its label in the plot, if it is a time over the dense update's limit."""
    is_baseline: bool = False

    def target(self) -> str:
        if not self.at_least and self.at_most == math.inf:
            return ""
        bound = f"at least {self.at_least:g}" if self.at_least else f"at most {self.at_most:g}"
        bound += f" {self.unit}" if self.unit in ("s", "ms", "MB", "MiB") else ""
        return bound if self.at_least <= self.value <= self.at_most else f"{bound}: **missed**"

    def cells(self) -> tuple[str, str, str]:
        """The cells under `TITLES`."""
        is_whole = self.value >= 100 or isinstance(self.value, int)
        digits = 0 if is_whole else 1 if self.value >= 10 else 2
        return self.work, f"{self.value:.{digits}f} {self.unit}", str(self.evidence)


def mebibytes(size: float) -> str:
    return f"{size / MIB:.1f} MiB"


def show(caption: str, figures: Iterable[Figure]) -> list[Figure]:
    """Prints each figure with its target as soon as it is measured, and returns them all."""
    shown: list[Figure] = []

    def rows() -> Iterator[tuple[str, ...]]:
        for figure in figures:
            shown.append(figure)
            yield *figure.cells(), figure.target()

    print(caption, end="\n\n")
    print_table((*TITLES, "Target"), rows())
    print()
    return shown


def replace_table(page: Path, marker: str, caption: str, figures: list[Figure]) -> None:
    """Replaces all that lies between the page's two markers."""
    before, _, after = page.read_text(encoding="utf-8").split(marker)
    table = io.StringIO()
    print_table(TITLES, map(Figure.cells, figures), table)
    text = f"{before}{marker}\n{caption}\n\n{table.getvalue()}{marker}{after}"
    page.write_text(text, encoding="utf-8")
