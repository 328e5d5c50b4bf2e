"""The tables for the terminal and for a page, from made-up figures. No benchmark runs."""

import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
sys.path.append(str(ROOT / "tests/benchmarks"))
from bench import figures  # noqa: E402

MARKERS = [figures.MARKER, figures.PEERS_MARKER, figures.SCALE_MARKER, figures.SERVERS_MARKER]
SLOW = figures.Figure("Slow work", 1.291, "x as long", figures.Times([3, 1, 2]), at_most=1.25)
QUICK = figures.Figure("Quick work", 136.2, "x fewer bytes", "a remark", at_least=130)


@pytest.mark.parametrize("marker", MARKERS)
def test_each_table_of_the_manual_is_replaced_alone_and_has_no_targets(marker, tmp_path):
    manual = (ROOT / "docs/speed.md").read_text(encoding="utf-8")
    page = tmp_path / "speed.md"
    page.write_text(manual, encoding="utf-8")
    figures.replace_table(page, marker, "A caption.", [SLOW, QUICK])
    before, table, after = page.read_text(encoding="utf-8").split(marker)
    assert [before, after] == manual.split(marker)[::2]
    assert table.splitlines()[1:] == [
        "A caption.",
        "",
        "| Work | Figure | Details |",
        "|------|--------|---------|",
        "| Slow work | 1.29 x as long | 2 s (1-3) |",
        "| Quick work | 136 x fewer bytes | a remark |",
    ]


def test_the_terminal_shows_each_figure_with_its_target_before_the_next_is_measured(capsys):
    def measure():
        yield SLOW
        assert capsys.readouterr().out.endswith("| 2 s (1-3) | at most 1.25: **missed** |\n")
        yield QUICK

    assert figures.show("A caption.", measure()) == [SLOW, QUICK]
    assert "| a remark | at least 130 |\n" in capsys.readouterr().out
