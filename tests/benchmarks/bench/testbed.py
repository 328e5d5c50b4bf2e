"""Runs jobs on the simulated cluster, and returns only what ended with the right bytes."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cluster import SCRATCH, Cluster, die

from bench.dumps import Fingerprints, first_difference, take_fingerprints
from bench.figures import Times, mebibytes

HOSTS = 8
BENCHMARKS = Path(__file__).resolve().parents[1]
ROOT = BENCHMARKS.parents[1]
MODELS = ROOT / "launch/models"
TINY = {
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


@dataclass(frozen=True)
class Work:
    """An update, with a host for each rank."""

    model: str
    trainer: str
    rollout: str
    layout: str = "plain"

    def flags(self, trainer: str | None = None) -> list[str]:
        sizes = ["--trainer", trainer or self.trainer, "--rollout", self.rollout]
        return [*sizes, "--layout", self.layout]


@dataclass(frozen=True)
class Run:
    steps: list[dict[str, Any]]
    """What it printed for each."""
    link_bytes: float
    """Of the busiest link and direction, averaged over the steps. For deltas, only payload."""

    def times(self, key: str = "seconds") -> Times:
        return Times([step[key] for step in self.steps])

    def __str__(self) -> str:
        return f"{self.times()}, {mebibytes(self.link_bytes)}"


def program(name: str, *arguments: object) -> list[str]:
    """A command line for another module of this package."""
    return [sys.executable, "-m", f"bench.{name}", *map(str, arguments)]


def records_of(command: list[str]) -> list[dict[str, Any]]:
    """Runs a command that prints a JSON object a line."""
    result = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    if result.returncode != 0:
        die(f"this ended with status {result.returncode}: {shlex.join(command)}")
    return [json.loads(line) for line in result.stdout.splitlines()]


def new_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=SCRATCH))


class Testbed:
    def __init__(self, cluster: Cluster, steps: int, is_tiny: bool, flags: list[str]) -> None:
        self.steps = steps
        self.is_tiny = is_tiny
        self._cluster = cluster
        self._flags = flags
        self._versions: dict[str, list[Path]] = {}
        self._references: dict[tuple[Work, Path], Fingerprints] = {}
        os.environ["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(BENCHMARKS), os.environ.get("PYTHONPATH")])
        )

    def config(self, model: str, depth: int = 1) -> Path:
        """A new folder with the model's config.json, with `depth` times the layers and words."""
        config = json.loads((MODELS / model / "config.json").read_text())
        config |= TINY if self.is_tiny else {}
        config |= {key: depth * config[key] for key in ("num_hidden_layers", "vocab_size")}
        folder = new_folder()
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    def versions(self, model: str) -> list[Path]:
        """A random checkpoint for each step, unlike the one before. The last is unlike them all."""
        if model not in self._versions:
            *pair, last = (self.config(model) for _ in range(3))
            records_of(program("checkpoints", "random", *pair, last))
            self._versions[model] = [*(pair[step % 2] for step in range(self.steps - 1)), last]
        return self._versions[model]

    def plan(self, work: Work, model: Path | None = None, *flags: str) -> dict[str, Any]:
        folder = ["--model", str(model or self.config(work.model))]
        command = ["weightcast", "plan", *folder, *work.flags(), "--ranks-per-node", "1", "--json"]
        return records_of([*command, *flags])[0]

    def stream(self, size: int) -> Run:
        source, sink = self._cluster.hosts[0], self._cluster.hosts[-1]
        receive = self._cluster.on(sink, program("stream", "receive"))
        with subprocess.Popen(receive, stdout=subprocess.PIPE, text=True) as receiver:
            assert receiver.stdout is not None
            port = receiver.stdout.readline().strip()
            send = program("stream", "send", sink, port, size, self.steps)
            return self._measure(self._cluster.on(source, send))

    def sync(self, work: Work, *flags: str, versions: list[Path] | None = None) -> Run:
        versions = versions or self.versions(work.model)
        models = [word for folder in versions for word in ("--model", str(folder))]
        command = ["weightcast", "sync", *models, *work.flags(), *flags, *self._flags]
        return self._verified([*command, "--check", "--json"], work, versions[-1])

    def baseline(self, name: str, work: Work, *flags: str) -> Run:
        model = self.versions(work.model)[-1]
        given = ["--model", model, "--steps", self.steps, "--meet", new_folder() / "store", *flags]
        return self._verified(program("baselines", name, *given), work, model)

    def within_host(self, ranks: int, command: list[str]) -> list[dict[str, Any]]:
        return records_of(self._cluster.mpirun(self._cluster.hosts[:1], ranks, command))

    def unshaped(self, command: list[str]) -> Run:
        """Runs a rank on each of two hosts, whose links have no limit meanwhile."""
        with self._cluster.unshaped():
            return self._measure(self._cluster.mpirun(self._cluster.hosts[:2], 1, command))

    def on_host(self, command: list[str]) -> list[dict[str, Any]]:
        """Runs one process, without MPI. Nothing else uses that host's loopback meanwhile."""
        return records_of(self._cluster.on(self._cluster.hosts[0], command))

    def _verified(self, command: list[str], work: Work, last: Path) -> Run:
        hosts = self._cluster.hosts[: len(self.plan(work)["ranks"])]
        dumps = new_folder()
        run = self._measure(self._cluster.mpirun(hosts, 1, [*command, "--dump", str(dumps)]))
        if place := first_difference(take_fingerprints(dumps), self._reference(work, last)):
            die(f"{place} differs from the reference, after: {shlex.join(command)}")
        return run

    def _reference(self, work: Work, model: Path) -> Fingerprints:
        """What one dense update gives, from an unsharded trainer and over no link."""
        if (work, model) not in self._references:
            receivers = sum(rank["engine"] is not None for rank in self.plan(work)["ranks"])
            dumps = new_folder()
            command = ["weightcast", "sync", "--model", str(model), *work.flags(trainer="tp=1")]
            self.within_host(1 + receivers, [*command, "--dump", str(dumps), "--json"])
            if len(list(dumps.iterdir())) != receivers:
                die(f"the reference run did not leave a dump for each of {receivers} ranks")
            self._references[work, model] = take_fingerprints(dumps)
        return self._references[work, model]

    def _measure(self, command: list[str]) -> Run:
        before = {host: self._cluster.traffic(host) for host in self._cluster.hosts}
        steps = records_of(command)
        pairs = [(start, self._cluster.traffic(host)) for host, start in before.items()]
        most = max(
            max(end.sent - start.sent, end.received - start.received) for start, end in pairs
        )
        return Run(steps, most / len(steps))
