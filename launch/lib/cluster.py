"""Runs an MPI job on simulated hosts with shaped links.

Each host is a network namespace, joined to one switch by a link that is limited in both
directions. COMMAND starts once for each rank. To give options to mpirun, put them after `--`,
before COMMAND.
"""

import argparse
import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

MAX_HOSTS = 250
SCRATCH = Path("/run")  # inside isolate(), a file system in memory that ends with the cluster
AGENT = SCRATCH / "on-host"  # a copy, as mpirun splits its agent's path at spaces
LIFELINE = "WEIGHTCAST_CLUSTER_LIFELINE"
TOOLS = {"ip": "iproute2", "tc": "iproute2", "unshare": "util-linux", "hostname": "hostname"}
STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)


def die(message: str) -> NoReturn:
    sys.exit(f"{Path(sys.argv[0]).stem}: {message}")


def exit_status(returncode: int) -> int:
    """As a shell reports it."""
    return returncode if returncode >= 0 else 128 - returncode


def count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive whole number")
    return int(text)


def rate(text: str) -> int:
    """Bits per second. The unit is required, since tc reads `mbps` as megabytes."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([mg])bit(?:/s)?", text.lower())
    bits = round(float(match[1]) * {"m": 1e6, "g": 1e9}[match[2]]) if match else 0
    if not 1e6 <= bits <= 1e11:
        raise argparse.ArgumentTypeError(f"'{text}' is not a rate from 1mbit to 100gbit")
    return bits


def unshare_command() -> list[str]:
    for tool, package in TOOLS.items():
        if not shutil.which(tool):
            die(f"found no `{tool}`; install it, as with `apt-get install {package}`")
    command = ["unshare", "--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    for candidate in (command, [*command, "--user", "--map-root-user"]):
        trial = subprocess.run(
            [*candidate, "true"], stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        if trial.returncode == 0:
            return candidate
    die(
        f"cannot make namespaces ({trial.stderr.strip()}). Run this as root, in a container with "
        "--privileged, or on a kernel that allows unprivileged user namespaces"
    )


def isolate() -> None:
    """Starts this program again in namespaces of its own, and returns only there.

    There it is process 1, so when it ends the kernel removes every process, link and mount that it
    made. It ends at once when the lifeline closes: a pipe from the process that started it.
    """
    if LIFELINE in os.environ:
        lifeline = int(os.environ.pop(LIFELINE))

        def end_with_lifeline() -> None:
            os.read(lifeline, 1)
            os._exit(1)

        threading.Thread(target=end_with_lifeline, daemon=True).start()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        set_up(f"mount -t tmpfs cluster {SCRATCH}")
        return

    os.environ["PATH"] += ":/usr/sbin:/sbin"
    command = [*unshare_command(), sys.executable, *sys.argv]
    inner_end, outer_end = os.pipe()
    signals: list[int] = []

    def stop(number: int, _frame: object) -> None:
        signals.append(number)
        if len(signals) == 1:
            os.close(outer_end)

    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)
    os.environ[LIFELINE] = str(inner_end)
    returncode = subprocess.call(command, pass_fds=[inner_end])
    sys.exit(exit_status(-signals[0] if signals else returncode))


def set_up(command: str) -> str:
    result = subprocess.run(
        command.split(), stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if result.returncode != 0:
        die(
            f"`{command}` failed: {result.stderr.strip()}\nThe cluster needs the right to mount "
            "and to make links, and a kernel with veth, bridge and sch_tbf"
        )
    return result.stdout


@dataclass(frozen=True)
class Traffic:
    """Bytes on a host's link, headers included."""

    sent: int
    received: int


class Cluster:
    """Hosts named host0, host1 and so on, each with an eth0. Make one after isolate()."""

    def __init__(self, hosts: int, bits_per_second: int) -> None:
        self.hosts = [f"host{index}" for index in range(hosts)]
        self._bits_per_second = bits_per_second
        names = ["127.0.0.1 localhost"]

        set_up("ip link add name switch up type bridge")
        for index, host in enumerate(self.hosts):
            address = f"10.77.0.{index + 1}"
            names.append(f"{address} {host}")
            set_up(f"ip netns add {host}")
            set_up(f"ip link add name {host} up master switch type veth peer eth0 netns {host}")
            set_up(f"ip -n {host} address add {address}/24 dev eth0")
            set_up(f"ip -n {host} link set eth0 up")
            set_up(f"ip -n {host} link set lo up")
        self._shape()

        (SCRATCH / "hosts").write_text("\n".join(names) + "\n")
        set_up(f"mount --bind {SCRATCH}/hosts /etc/hosts")
        shutil.copy(Path(__file__).with_name(AGENT.name), AGENT)

    def _shape(self) -> None:
        # The bucket holds at least a millisecond of traffic, or fast links fall short of the rate.
        burst = max(256 * 1024, self._bits_per_second // 8000)
        self._at_each_end("add", f"tbf rate {self._bits_per_second}bit burst {burst} latency 50ms")

    def _at_each_end(self, action: str, discipline: str = "") -> None:
        for host in self.hosts:
            set_up(f"tc qdisc {action} dev {host} root {discipline}")
            set_up(f"tc -n {host} qdisc {action} dev eth0 root {discipline}")

    @contextlib.contextmanager
    def unshaped(self) -> Iterator[None]:
        """Meanwhile the links have no limit, and are as fast as the machine's cores."""
        self._at_each_end("delete")
        try:
            yield
        finally:
            self._shape()

    @staticmethod
    def on(host: str, command: list[str]) -> list[str]:
        """A command line that runs `command` on `host`, from anywhere in the cluster."""
        return [str(AGENT), host, f"exec {shlex.join(command)}"]

    def mpi_settings(self) -> list[str]:
        """The variables with which mpirun finds its way among the hosts."""
        return f"""
            OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
            PRTE_MCA_plm=ssh PRTE_MCA_plm_ssh_agent={AGENT}
            PRTE_MCA_plm_ssh_no_tree_spawn=1 PRTE_MCA_prte_tmpdir_base={SCRATCH}
            OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,sm,tcp OMPI_MCA_btl_tcp_if_include=eth0
            OMPI_MCA_btl_sm_backing_directory={SCRATCH} OMPI_MCA_mpi_yield_when_idle=1
            GLOO_SOCKET_IFNAME=eth0 OMP_NUM_THREADS={os.environ.get("OMP_NUM_THREADS") or 1}
        """.split()

    def login(self, host: str, command: list[str]) -> list[str]:
        """Like `on`, for a command that calls mpirun."""
        return self.on(host, ["env", *self.mpi_settings(), *command])

    def mpirun(self, hosts: list[str], ranks_per_host: int, command: list[str]) -> list[str]:
        """A command line that runs `command` on `hosts`, whose ranks are numbered host by host."""
        options = f"""
            --bind-to none -x GLOO_SOCKET_IFNAME -x OMP_NUM_THREADS
            --host {",".join(f"{host}:{ranks_per_host}" for host in hosts)}
            -np {len(hosts) * ranks_per_host}
        """
        return self.login(hosts[0], ["mpirun", *options.split(), *command])

    def traffic(self, host: str) -> Traffic:
        [link] = json.loads(set_up(f"ip -n {host} -json -statistics link show eth0"))
        return Traffic(link["stats64"]["tx"]["bytes"], link["stats64"]["rx"]["bytes"])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="launch/cluster", description=__doc__)
    parser.add_argument("--hosts", type=count, required=True, help=f"at most {MAX_HOSTS}")
    parser.add_argument("--ranks-per-host", type=count, default=1, help="default: %(default)s")
    links = parser.add_mutually_exclusive_group()
    links.add_argument(
        "--rate", type=rate, default="400mbit", help="of each link, each way; default: %(default)s"
    )
    links.add_argument("--unshaped", action="store_true", help="put no limit on the links")
    parser.add_argument(
        "--counters", action="store_true", help="show what each link carried, on standard error"
    )
    parser.add_argument(
        "--login", action="store_true", help="run COMMAND once, on host0, to call mpirun itself"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    arguments = parser.parse_args()
    if arguments.command[:1] == ["--"]:
        del arguments.command[0]
    if not arguments.command:
        parser.error("name a command to run")
    if arguments.hosts > MAX_HOSTS:
        parser.error(f"a cluster has at most {MAX_HOSTS} hosts")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    isolate()
    cluster = Cluster(arguments.hosts, arguments.rate)
    if arguments.login:
        job = cluster.login(cluster.hosts[0], arguments.command)
    else:
        job = cluster.mpirun(cluster.hosts, arguments.ranks_per_host, arguments.command)
    with cluster.unshaped() if arguments.unshaped else contextlib.nullcontext():
        status = exit_status(subprocess.call(job))
    if arguments.counters:
        print(f"{'host':<8}{'bytes sent':>16}{'bytes received':>16}", file=sys.stderr)
        for host in cluster.hosts:
            traffic = cluster.traffic(host)
            print(f"{host:<8}{traffic.sent:>16,}{traffic.received:>16,}", file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main())
