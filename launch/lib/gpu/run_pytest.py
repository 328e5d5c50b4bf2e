"""Usage: run_pytest.py [PYTEST'S ARGUMENT]...

Runs pytest, and prints each case as GoogleTest would, at once. pytest itself keeps its failures for
the end, which a run that is cut off does not reach, and exits with 0 after skipping.
"""

import sys

import pytest


def show(*lines: str) -> None:
    print("", *filter(None, lines), sep="\n", file=sys.__stdout__, flush=True)


class Reporter:
    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped:
            show(report.longreprtext, f"[  SKIPPED ] {report.nodeid} (0 ms)")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        show(f"[ RUN      ] {nodeid}")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            mark = {"passed": "       OK ", "failed": "  FAILED  ", "skipped": "  SKIPPED "}
            result = f"[{mark[report.outcome]}] {report.nodeid} ({report.duration * 1000:.0f} ms)"
            cause = "" if report.passed else report.longreprtext
            show(report.capstdout, report.capstderr, cause, result)

    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        """Leaves out pytest's own letter for a case that passes."""
        return ("passed", "", "") if report.passed and report.when == "call" else None


if __name__ == "__main__":
    sys.exit(pytest.main(["--show-capture=no", *sys.argv[1:]], plugins=[Reporter()]))
