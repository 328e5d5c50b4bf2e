"""Measures weightcast against the limit of its links, and against three baselines.

Each figure is a ratio within this run, and counts only if the engines end with the right bytes.
Any other flag goes to `weightcast sync`. docs/speed.md gives the method.
"""

import argparse
from pathlib import Path

from bench import link_rows, local_rows
from bench.figures import HEADING, MARKER, Figure, replace_table
from bench.testbed import HOSTS, Testbed
from cluster import Cluster, count, isolate, rate

ROWS = {
    "dense": link_rows.dense,
    "baselines": link_rows.baselines,
    "moe": link_rows.moe,
    "fan-out": link_rows.fan_out,
    "fp8": link_rows.fp8,
    "delta": link_rows.delta,
    "pause": link_rows.pause,
    "host": local_rows.host,
    "memory": local_rows.memory,
    "plan": local_rows.plan,
}
OWN_FLAGS = {
    *("--model", "--trainer", "--rollout", "--layout", "--schedule", "--mode"),
    *("--delta", "--random", "--check", "--dump", "--json"),
}


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="launch/benchmark", description=__doc__, allow_abbrev=False
    )
    parser.add_argument(
        "--row", choices=ROWS, action="append", help="may be repeated; default: every row"
    )
    parser.add_argument("--rate", type=rate, default="400mbit", help="default: %(default)s")
    parser.add_argument("--steps", type=count, default=3, help="default: %(default)s")
    parser.add_argument(
        "--tiny", action="store_true", help="use tiny models, which only show that it all runs"
    )
    parser.add_argument(
        "--page", type=Path, help="put the table in this page, and the plot beside it as an SVG"
    )
    arguments, flags = parser.parse_known_args()
    if taken := sorted(OWN_FLAGS & {flag.partition("=")[0] for flag in flags}):
        parser.error(f"the benchmark sets {', '.join(taken)} itself")
    if page := arguments.page:
        if not page.is_file() or page.read_text(encoding="utf-8").count(MARKER) != 2:
            parser.error(f"{page} must be a file with two lines {MARKER}, around the table")
        if "dense" not in (arguments.row or ROWS):
            parser.error("the plot needs --row dense")
    return arguments, flags


def main() -> None:
    arguments, flags = parse_arguments()
    isolate()
    testbed = Testbed(Cluster(HOSTS, arguments.rate), arguments.steps, arguments.tiny, flags)
    caption = " ".join(
        [
            f"Links of {arguments.rate / 1e6:g} Mbit/s, and medians of {arguments.steps} steps.",
            *(["The models are tiny, so the figures mean nothing."] if arguments.tiny else []),
            *([f"`weightcast sync` ran with `{' '.join(flags)}`."] if flags else []),
        ]
    )
    print(caption, HEADING, sep="\n\n", flush=True)
    figures: list[Figure] = []
    for row in dict.fromkeys(arguments.row or ROWS):
        for figure in ROWS[row](testbed):
            figures.append(figure)
            print(figure, flush=True)

    if arguments.page:
        from bench.plot import draw  # only this needs matplotlib

        replace_table(arguments.page, caption, figures)
        draw(figures, arguments.page.with_suffix(".svg"))


if __name__ == "__main__":
    main()
