"""Times weight updates on a simulated cluster against a plain TCP stream.

On 8 hosts, random weights go from a tp=2 trainer to three tp=2 engines. Each row's time is divided
by what one stream needs for one receiver's shard. The row `pause` updates one such engine in each
mode, and divides the staged pause by the in-place one. Any other flag goes to `weightcast sync`.
"""

import argparse
import filecmp
import json
import shlex
import shutil
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from cluster import SCRATCH, Cluster, count, die, isolate, rate

HERE = Path(__file__).resolve().parent
TRAINER, TRAINER_RANKS = "tp=2", 2
ROLLOUT, ROLLOUT_RANKS = "tp=2,replicas=3", 6
# Each row's flags for `weightcast sync`.
ROWS = {
    "relay": ["--schedule", "relay"],
    "broadcast": ["--schedule", "broadcast"],
}
PAUSE_ROW = "pause"
ENGINE, ENGINE_RANKS = "tp=2", 2  # the first of ROLLOUT's
OWN_FLAGS = {"--trainer", "--rollout", "--schedule", "--mode", "--random", "--dump", "--json"}
MIB = 1 << 20


@dataclass(frozen=True)
class Measurement:
    seconds: list[float]  # of each step
    sent: float  # the most bytes that any host's link carried out, per step
    received: float  # and in


def output_of(command: list[str]) -> list[str]:
    result = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    if result.returncode != 0:
        die(f"this ended with status {result.returncode}: {shlex.join(command)}")
    return result.stdout.splitlines()


def tensor_bytes(dump: Path) -> int:
    with dump.open("rb") as file:
        return dump.stat().st_size - 8 - int.from_bytes(file.read(8), "little")


class Benchmark:
    def __init__(self, cluster: Cluster, model: Path, steps: int, flags: list[str]) -> None:
        self._cluster = cluster
        self._steps = steps
        self._sync = [
            *["weightcast", "sync", "--model", str(model), "--random"],
            *["--steps", str(steps), "--json", *flags],
        ]
        self._expected = self._dump_reference()
        self.shard_bytes = max(map(tensor_bytes, self._expected))

    def _dump_reference(self) -> list[Path]:
        """The same weights from an unsharded trainer, within one host, so over no shaped link."""
        folder = SCRATCH / "expected"
        command = [*self._sync, "--trainer", "tp=1", "--rollout", ROLLOUT, "--dump", str(folder)]
        output_of(self._cluster.mpirun(self._cluster.hosts[:1], 1 + ROLLOUT_RANKS, command))
        dumps = sorted(folder.glob("*.safetensors"))
        if len(dumps) != ROLLOUT_RANKS:
            die(f"the reference run left {len(dumps)} dumps for {ROLLOUT_RANKS} rollout ranks")
        return dumps

    def _run(self, command: list[str]) -> tuple[list[str], float, float]:
        """Its output, and the most bytes per step that any host sent and received."""
        before = {host: self._cluster.traffic(host) for host in self._cluster.hosts}
        lines = output_of(command)
        pairs = [(start, self._cluster.traffic(host)) for host, start in before.items()]
        sent = max(end.sent - start.sent for start, end in pairs)
        received = max(end.received - start.received for start, end in pairs)
        return lines, sent / self._steps, received / self._steps

    def stream(self) -> Measurement:
        source, sink = self._cluster.hosts[0], self._cluster.hosts[-1]
        program = [sys.executable, str(HERE / "stream.py")]
        receive = self._cluster.on(sink, [*program, "receive"])
        receiver = subprocess.Popen(receive, stdout=subprocess.PIPE, text=True)
        assert receiver.stdout is not None
        port = receiver.stdout.readline().strip()
        send = [*program, "send", sink, port, str(self.shard_bytes), str(self._steps)]
        lines, sent, received = self._run(self._cluster.on(source, send))
        receiver.communicate()
        return Measurement([float(line) for line in lines], sent, received)

    def update(self, row: str) -> Measurement:
        return self._measure(row, [*ROWS[row], "--rollout", ROLLOUT], ROLLOUT_RANKS, "seconds")

    def pause(self, mode: str) -> Measurement:
        flags = ["--mode", mode, "--rollout", ENGINE]
        return self._measure(mode, flags, ENGINE_RANKS, "pause_seconds")

    def _measure(self, name: str, flags: list[str], receivers: int, key: str) -> Measurement:
        """One `sync` with a host for each rank. It counts only if the dumps are right."""
        folder = SCRATCH / "actual"
        command = [*self._sync, *flags, "--trainer", TRAINER, "--dump", str(folder)]
        hosts = self._cluster.hosts[: TRAINER_RANKS + receivers]
        lines, sent, received = self._run(self._cluster.mpirun(hosts, 1, command))
        for expected in self._expected[:receivers]:
            actual = folder / expected.name
            if not actual.exists() or not filecmp.cmp(expected, actual, shallow=False):
                die(f"after the {name} run, {expected.name} differs from the reference")
        shutil.rmtree(folder)
        return Measurement([json.loads(line)[key] for line in lines], sent, received)


def print_heading(title: str) -> None:
    print(f"\n{title:<12}{'ratio':>7}{'seconds':>10}{'range':>16}{'MiB out':>10}{'MiB in':>10}")


def print_row(name: str, measured: Measurement, yardstick: Measurement) -> None:
    median = statistics.median(measured.seconds)
    ratio = median / statistics.median(yardstick.seconds)
    spread = f"{min(measured.seconds):.3f}-{max(measured.seconds):.3f}"
    print(
        f"{name:<12}{ratio:>7.3f}{median:>10.3f}{spread:>16}"
        f"{measured.sent / MIB:>10.1f}{measured.received / MIB:>10.1f}",
        flush=True,
    )


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="launch/benchmark", description=__doc__, allow_abbrev=False
    )
    parser.add_argument(
        "--model",
        type=Path,
        default=HERE.parent / "models" / "llama-256mib",
        help="a folder with a config.json; default: a Llama of 256 MiB",
    )
    parser.add_argument("--rate", type=rate, default="400mbit", help="default: %(default)s")
    parser.add_argument("--steps", type=count, default=3, help="default: %(default)s")
    parser.add_argument(
        "--row",
        choices=[*ROWS, PAUSE_ROW],
        action="append",
        help="may be repeated; default: every row",
    )
    arguments, flags = parser.parse_known_args()
    if taken := sorted(OWN_FLAGS & {flag.partition("=")[0] for flag in flags}):
        parser.error(f"the benchmark sets {', '.join(taken)} itself")
    return arguments, flags


def main() -> None:
    arguments, flags = parse_arguments()
    isolate()
    cluster = Cluster(TRAINER_RANKS + ROLLOUT_RANKS, arguments.rate)
    benchmark = Benchmark(cluster, arguments.model, arguments.steps, flags)
    print(f"{arguments.model.resolve().name}, from {TRAINER} to {ROLLOUT}", *flags)
    print(
        f"{len(cluster.hosts)} hosts at {arguments.rate / 1e6:g} Mbit/s; a receiver's shard is "
        f"{benchmark.shard_bytes / MIB:.1f} MiB; median of {arguments.steps} steps"
    )
    rows = arguments.row or [*ROWS, PAUSE_ROW]
    if schedules := [row for row in rows if row in ROWS]:
        print_heading("update")
        stream = benchmark.stream()
        print_row("stream", stream, stream)
        for row in schedules:
            print_row(row, benchmark.update(row), stream)
    if PAUSE_ROW in rows:
        print_heading(f"pause, {ENGINE}")
        in_place = benchmark.pause("in-place")
        print_row("in-place", in_place, in_place)
        print_row("staged", benchmark.pause("staged"), in_place)
    print("\nEvery dump equals the reference, byte for byte.")


if __name__ == "__main__":
    main()
