"""The benchmarks' table printer. It writes Markdown, for the terminal and for a page alike."""

from collections.abc import Iterable, Sequence
from typing import TextIO


def print_table(
    titles: Sequence[str], rows: Iterable[Sequence[str]], file: TextIO | None = None
) -> None:
    """Prints each row as soon as it is ready. A cell is padded to the width of its title."""

    def print_row(cells: Sequence[str]) -> None:
        padded = (cell.ljust(len(title)) for cell, title in zip(cells, titles, strict=True))
        print(f"| {' | '.join(padded)} |", file=file, flush=True)

    print_row(titles)
    print("|" + "|".join("-" * (len(title) + 2) for title in titles) + "|", file=file, flush=True)
    for row in rows:
        print_row(row)
