"""The logs, the lines on the terminal and the table. All are written as results come."""

import re
import time
from collections import Counter, defaultdict, deque
from pathlib import Path

from . import RefusalError
from .jobs import Job, Outcome

SUMMARY = "summary.txt"
# Past either size, only the last lines of a job are kept. A log then stays under 16 MiB.
BYTES_OF_A_JOB = 2 << 20
BYTES_OF_A_LOG = 12 << 20
LONGEST_LINE = 2000
LAST_LINES_KEPT = 40
LINES_SHOWN = 6  # of a job that does not pass: its first errors, or else its last lines
ERROR = re.compile(r"[Ee]rror:|FAILED|Failure$|NCCL WARN")


class Report:
    def __init__(self, folder: Path, logs: list[str], start: float) -> None:
        self.folder = folder
        self.start = start
        self.jobs: list[Job] = []
        self.sizes = Counter[Job | str]()
        self.last_lines = defaultdict[Job, deque[str]](lambda: deque(maxlen=LAST_LINES_KEPT))
        self.errors = defaultdict[Job, list[str]](list)
        self.left_out = Counter[Job]()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for log in logs:
                self.path_of(log).unlink(missing_ok=True)
            self.save_table()
        except OSError as error:
            raise RefusalError(f"cannot write the logs: {error}. Give another --out.") from None

    def path_of(self, log: str) -> Path:
        return self.folder / f"{log}.log"

    def clock(self) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self.start), 60)
        return f"{minutes}:{seconds:02}"

    def write(self, job: Job, line: str) -> None:
        data = f"{self.clock()} {job.name}| {line}\n".encode()
        self.sizes.update({job: len(data), job.log: len(data)})
        with self.path_of(job.log).open("ab") as log:
            log.write(data)

    def began(self, job: Job, command: str) -> None:
        self.write(job, f"$ {command}")
        self.save_table()

    def printed(self, job: Job, line: str) -> None:
        line = line[:LONGEST_LINE]
        self.last_lines[job].append(line)
        errors = self.errors[job]
        explains = errors and errors[-1].endswith("Failure")  # GoogleTest says why on the next line
        if len(errors) < LINES_SHOWN and (explains or ERROR.search(line)):
            errors.append(line)
        if self.sizes[job] > BYTES_OF_A_JOB or self.sizes[job.log] > BYTES_OF_A_LOG:
            self.left_out[job] += 1
            return
        self.write(job, line)
        if job.shown:
            print(line, flush=True)

    def ended(self, job: Job) -> None:
        last = list(self.last_lines[job])
        if left_out := self.left_out[job]:
            self.write(job, f"The log is too long for {left_out} lines. The last of them follow.")
            for line in last[-left_out:]:
                self.write(job, line)
        verdict = f"{job.outcome} ({job.notes()})" if job.notes() else job.outcome
        self.write(job, verdict)
        self.save_table()
        print(f"{self.clock()} {job.name}: {verdict}", flush=True)
        if job.outcome is not Outcome.PASSED and not job.shown:
            for line in self.errors[job] or last[-LINES_SHOWN:]:
                print(f"    {line[:200]}", flush=True)

    def table(self) -> str:
        rows = [("Step", "Result", "Seconds", "Notes")]
        for job in self.jobs:
            seconds = "" if job.seconds is None else f"{job.seconds:.0f}"
            rows.append((job.name, job.outcome, seconds, job.notes()))
        names, results = (max(len(row[column]) for row in rows) for column in (0, 1))
        lines = [f"{a:{names}}  {b:{results}}  {c:>7}  {d}".rstrip() for a, b, c, d in rows]
        return "\n".join(lines)

    def save_table(self, verdict: str = "The command has not finished.") -> None:
        (self.folder / SUMMARY).write_text(f"{self.table()}\n\n{verdict}\n")
