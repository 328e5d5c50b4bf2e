"""Measures weightcast against the limit of its links, and against three baselines.

Each figure is a ratio within this run, and counts only if the engines end with the right bytes.
Any other flag goes to `weightcast sync`. docs/speed.md describes the measurements.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "launch/lib"))
from bench import (
    link_rows,
    local_rows,
    predicted_rows,
    scale_rows,
    server_rows,
    unshaped_rows,
)
from bench.figures import (
    MARKER,
    PEERS_MARKER,
    SCALE_MARKER,
    SERVERS_MARKER,
    replace_table,
    show,
)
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
    "unshaped": unshaped_rows.unshaped,
    "peers": unshaped_rows.peers,
    "host": local_rows.host,
    "memory": local_rows.memory,
    "plan": local_rows.plan,
    "predicted": predicted_rows.predicted,
    "scale": scale_rows.scale,
    "servers": server_rows.servers,
}
USUAL_ROWS = [row for row in ROWS if row not in ("peers", "servers")]  # which install more
OWN_MARKERS = {"peers": PEERS_MARKER, "scale": SCALE_MARKER, "servers": SERVERS_MARKER}
OWN_FLAGS = {
    *("--model", "--trainer", "--rollout", "--layout", "--schedule", "--mode"),
    *("--delta", "--random", "--check", "--dump", "--json"),
}


def by_table(rows: list[str] | None) -> dict[str, list[str]]:
    """The rows to run, under the marker of their table in the page."""
    tables: dict[str, list[str]] = {}
    for row in dict.fromkeys(rows or USUAL_ROWS):
        tables.setdefault(OWN_MARKERS.get(row, MARKER), []).append(row)
    return tables


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="launch/benchmark", description=__doc__, allow_abbrev=False
    )
    parser.add_argument(
        "--row",
        choices=ROWS,
        action="append",
        help="may be repeated; default: all but peers and servers",
    )
    parser.add_argument("--rate", type=rate, default="400mbit", help="default: %(default)s")
    parser.add_argument("--steps", type=count, default=3, help="default: %(default)s")
    parser.add_argument(
        "--tiny", action="store_true", help="use tiny models, which only show that it all runs"
    )
    parser.add_argument(
        "--page",
        type=Path,
        help="write the tables into this page, without targets, and the plot beside it",
    )
    arguments, flags = parser.parse_known_args()
    if taken := sorted(OWN_FLAGS & {flag.partition("=")[0] for flag in flags}):
        parser.error(f"the benchmark sets {', '.join(taken)} itself")
    if page := arguments.page:
        for marker, rows in by_table(arguments.row).items():
            if not page.is_file() or page.read_text(encoding="utf-8").count(marker) != 2:
                parser.error(f"{page} must be a file with two lines {marker}, around the table")
            if marker == MARKER and "dense" not in rows:
                parser.error("the plot needs --row dense")
    return arguments, flags


def describe(marker: str, arguments: argparse.Namespace, flags: list[str]) -> str:
    """The caption of a table."""
    if marker == SCALE_MARKER:
        sentences = ["All ranks are on one host, and talk over its loopback."]
    elif marker == PEERS_MARKER:
        steps = unshaped_rows.MORE_STEPS * arguments.steps
        sentences = [f"Two hosts with unshaped links, and medians of {steps} steps."]
    else:
        has_flags = flags and marker == MARKER
        sentences = [
            f"Links of {arguments.rate / 1e6:g} Mbit/s, and medians of {arguments.steps} steps.",
            *([f"`weightcast sync` ran with `{' '.join(flags)}`."] if has_flags else []),
        ]
    if arguments.tiny:
        sentences.append("The models are tiny, so the figures mean nothing.")
    return " ".join(sentences)


def main() -> None:
    arguments, flags = parse_arguments()
    if "servers" in (arguments.row or ()) and not arguments.tiny:
        server_rows.download()  # no route leads out of the cluster
    isolate()
    testbed = Testbed(Cluster(HOSTS, arguments.rate), arguments.steps, arguments.tiny, flags)
    for marker, rows in by_table(arguments.row).items():
        caption = describe(marker, arguments, flags)
        figures = show(caption, (figure for row in rows for figure in ROWS[row](testbed)))
        if arguments.page:
            replace_table(arguments.page, marker, caption, figures)
        if arguments.page and marker == MARKER:
            from bench.plot import draw  # only this needs matplotlib

            draw(figures, arguments.page.with_suffix(".svg"))


if __name__ == "__main__":
    main()
