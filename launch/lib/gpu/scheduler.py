"""Runs jobs side by side, each within its limits and all within one deadline."""

import os
import selectors
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import FrameType

from .jobs import Job, Outcome
from .report import Report

SUPERVISE = [sys.executable, "-I", "-S", str(Path(__file__).with_name("supervise.py"))]
SECONDS_TO_STOP = 8  # more than supervise.py takes
LONGEST_UNFINISHED_LINE = 1 << 16


class Running:
    def __init__(self, job: Job, report: Report) -> None:
        self.job, self.report = job, report
        self.start = self.heard = time.monotonic()
        self.stopped = False
        self.unfinished_line = b""
        job.rule_out(Outcome.CUT_OFF, "it had not finished")  # in case this process is killed
        report.began(job, shlex.join([*map("=".join, job.variables.items()), *job.command]))
        self.output, writing = os.pipe()
        os.set_blocking(self.output, False)
        self.process = subprocess.Popen(
            [*SUPERVISE, *job.command],
            cwd=job.folder,
            env=os.environ | job.variables,
            stdin=subprocess.DEVNULL,
            stdout=writing,
            stderr=writing,
            start_new_session=True,
        )
        os.close(writing)

    def read(self) -> bool:
        """Takes some of the output, and says whether there was any."""
        try:
            data = os.read(self.output, 1 << 16)
        except BlockingIOError:
            return False
        if data:
            self.heard = time.monotonic()
        *lines, self.unfinished_line = (self.unfinished_line + data).split(b"\n")
        if not data or len(self.unfinished_line) > LONGEST_UNFINISHED_LINE:
            lines.append(self.unfinished_line)
            self.unfinished_line = b""
        for line in filter(None, lines):
            text = line.decode(errors="replace")
            self.job.read(text)
            self.report.printed(self.job, text)
        return bool(data)

    def overdue(self) -> str | None:
        now = time.monotonic()
        if now - self.start > self.job.limit:
            return f"it ran past its {self.job.limit:.0f} s"
        if now - self.heard > self.job.silence_limit:
            return f"it printed nothing for {self.job.silence_limit:.0f} s"
        return None

    def stop(self, reason: str) -> None:
        if not self.stopped:
            self.stopped, self.job.reason = True, reason
            self.process.terminate()

    def finish(self) -> None:
        while self.read():
            pass
        os.close(self.output)
        self.job.seconds = time.monotonic() - self.start
        if not self.stopped:
            self.job.reason = ""
            self.job.judge(self.process.returncode)
        self.report.ended(self.job)


class Scheduler:
    def __init__(self, report: Report, deadline: float, ranks: int) -> None:
        self.report = report
        self.deadline = deadline - SECONDS_TO_STOP
        self.ranks = ranks
        self.interrupted = False
        for number in signal.SIGHUP, signal.SIGINT, signal.SIGTERM:
            signal.signal(number, self.interrupt)

    def interrupt(self, _number: int, _frame: FrameType | None) -> None:
        self.interrupted = True

    def reason_to_stop(self) -> str | None:
        if self.interrupted:
            return "the command was interrupted"
        return "the command's time was up" if time.monotonic() > self.deadline else None

    def start_those_that_fit(self, waiting: list[Job], running: list[Running]) -> None:
        for job in list(waiting):
            busy = [it.job for it in running]
            taken = sum(it.ranks for it in busy)
            if taken and taken + job.ranks > self.ranks:
                continue
            if any(need in waiting or need in busy for need in job.needs):
                continue
            waiting.remove(job)
            if unmet := [need.name for need in job.needs if need.outcome is not Outcome.PASSED]:
                job.rule_out(Outcome.NOT_REACHED, f"it needs {' and '.join(unmet)}")
            else:
                running.append(Running(job, self.report))

    def run(self, jobs: list[Job]) -> None:
        """Starts in order those that are not ruled out, and returns when none is left."""
        waiting = [job for job in jobs if job.outcome is Outcome.NOT_REACHED]
        running: list[Running] = []
        while waiting or running:
            if reason := self.reason_to_stop():
                while waiting:
                    waiting.pop().rule_out(Outcome.NOT_REACHED, reason)
            self.start_those_that_fit(waiting, running)
            with selectors.DefaultSelector() as outputs:
                for it in running:
                    outputs.register(it.output, selectors.EVENT_READ)
                outputs.select(0.1)
            for it in list(running):
                it.read()
                if it.process.poll() is not None:
                    running.remove(it)
                    it.finish()
                elif cause := reason or it.overdue():
                    it.stop(cause)
