"""The benchmark on tiny models. Nothing here judges a time."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import weightcast as wc

ROOT = Path(__file__).resolve().parents[3]
BENCHMARK = ROOT / "tests/benchmarks/benchmark.py"
PROGRAMS = Path(wc._core.__file__).parents[2] / "bin"
MARKER = "<!-- written by launch/benchmark -->"
SCALE_MARKER = "<!-- written by launch/benchmark: scale -->"
SERVERS_MARKER = "<!-- written by launch/benchmark: servers -->"
SHARD_MIB = 1.7  # half of 2 * (2 * 1024 * 256 + 2 * 256 * (1024 + 1536)) bytes, and the norms


def benchmark(*flags, before=()):
    path = os.pathsep.join(map(str, [*before, PROGRAMS, os.environ["PATH"]]))
    command = [sys.executable, "-B", BENCHMARK, "--tiny", "--steps", "1", *flags]
    environment = os.environ | {"PATH": path, "LD_PRELOAD": ""}  # its hosts have names
    return subprocess.run(command, capture_output=True, text=True, timeout=800, env=environment)


def rows_of(text):
    """The cells of each row, less the target that only the terminal shows."""
    lines = [line.strip("|").split("|") for line in text.splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in line[:3]] for line in lines[1:]]


def test_the_dense_update_crosses_the_links_and_reaches_the_page_and_the_plot(tmp_path):
    page = tmp_path / "a page.md"
    page.write_text(f"before\n{MARKER}\nstale\n{MARKER}\nafter\n")
    result = benchmark("--row", "dense", "--page", page, "--bucket-size", "256KiB")
    assert result.returncode == 0, result.stderr
    text = page.read_text()
    assert re.fullmatch(r"before\n.*\nafter\n", text, re.DOTALL)
    assert "stale" not in text
    assert rows_of(text) == rows_of(result.stdout)
    relay, broadcast = (float(re.search(r"([\d.]+) MiB", row[2])[1]) for row in rows_of(text)[::2])
    assert SHARD_MIB <= relay < broadcast
    labels = ElementTree.parse(page.with_suffix(".svg")).getroot().itertext()
    assert "weightcast" in labels


def test_every_other_row_runs():
    names = [
        "baselines",
        "moe",
        "fan-out",
        "fp8",
        "delta",
        "pause",
        "unshaped",
        "host",
        "memory",
        "plan",
        "predicted",
    ]
    result = benchmark(*(f"--row={name}" for name in names))
    assert result.returncode == 0, result.stderr
    figures = [float(row[1].split()[0]) for row in rows_of(result.stdout)]
    assert len(figures) == 34
    assert min(figures) > 0


def test_the_scale_rows_have_a_table_of_their_own(tmp_path):
    page = tmp_path / "page.md"
    other = f"{MARKER}\nkept\n{MARKER}\n"
    page.write_text(f"{other}{SCALE_MARKER}\nstale\n{SCALE_MARKER}\n")
    result = benchmark("--row", "scale", "--page", page)
    assert result.returncode == 0, result.stderr
    text = page.read_text()
    assert text.startswith(other)
    assert "stale" not in text
    assert rows_of(text) == rows_of(result.stdout)
    assert len(rows_of(text)) == 9


def test_real_servers_are_measured_from_their_clients_side(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"{SERVERS_MARKER}\n{SERVERS_MARKER}\n")
    result = benchmark("--row", "servers", "--page", page)
    assert result.returncode == 0, result.stderr
    rows = rows_of(page.read_text())
    assert rows == rows_of(result.stdout)
    assert len(rows) == 15
    [pauses] = [row for row in rows if "requests to pause" in row[1]]
    assert pauses[1] == "0 requests to pause"
    assert pauses[2].endswith("made 3")  # so the logs would have shown one


def test_wrong_weights_fail_the_benchmark(tmp_path):
    wrapper = tmp_path / "weightcast"
    wrapper.write_text(
        '#!/bin/sh\ncase "$*" in "sync "*"--trainer tp=2"*) set -- "$@" --random ;; esac\n'
        f'exec "{PROGRAMS}/weightcast" "$@"\n'
    )
    wrapper.chmod(0o755)
    result = benchmark("--row", "dense", before=[tmp_path])
    assert result.returncode == 1
    assert "differs from the reference" in result.stderr
    assert not rows_of(result.stdout)


def test_a_mover_that_leaves_out_the_last_word_fails_its_turn(tmp_path):
    script = tmp_path / "short.py"
    script.write_text(
        "import sys\n"
        "from bench.unshaped import plain, turns\n"
        "def short(pair):\n"
        "    mover = plain.PlainSocket(pair)\n"
        "    mover._bytes = mover._bytes[:-8]\n"
        "    return mover\n"
        "turns.main(turns.MOVERS | {'short': short}, sys.argv[1], '1', 'socket', 'short')\n"
    )
    config = json.loads((ROOT / "launch/models/llama-256mib/config.json").read_text())
    config |= {"vocab_size": 128, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    cluster = [sys.executable, ROOT / "launch/lib/cluster.py", "--hosts", "2", "--unshaped"]
    path = os.pathsep.join([str(BENCHMARK.parent), os.environ["PYTHONPATH"]])
    result = subprocess.run(
        [*cluster, sys.executable, "-B", script, tmp_path],
        capture_output=True,
        text=True,
        timeout=200,
        env=os.environ | {"PYTHONPATH": path, "LD_PRELOAD": ""},
    )
    assert result.returncode != 0
    assert "over short, version 0 did not arrive as it was sent" in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--mode=staged"], "sets --mode itself"), (["--page", __file__], "two lines")],
)
def test_bad_flags_are_refused_before_anything_runs(flags, message):
    result = benchmark(*flags)
    assert result.returncode == 2
    assert message in result.stderr
