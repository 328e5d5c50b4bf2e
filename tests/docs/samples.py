"""Finds the manual's code samples. As a program, writes those in C++ into one source file."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def samples(language):
    """The page, the first line's number and the text of each."""
    for page in PAGES:
        text = page.read_text()
        for match in re.finditer(rf"^```{language}\n(.*?)^```", text, re.M | re.S):
            yield page, text.count("\n", 0, match.start(1)) + 1, match[1]


def write_cpp(path):
    parts = ['#include "docs/context.hpp"']
    for number, (page, line, code) in enumerate(samples("cpp")):
        located = f'#line {line} "{page.name}"\n{code}'
        if code.startswith("#include"):
            parts.append(located)
        else:
            body = f"struct Sample{number} : Context {{ void run() {{\n{located}}} }};"
            parts.append(f"namespace weightcast::test {{ {body} }}")
    path.write_text("\n".join(parts) + "\n")


if __name__ == "__main__":
    write_cpp(Path(sys.argv[1]))
