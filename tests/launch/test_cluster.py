"""The simulated cluster, with the mpirun on PATH. Needs root or user namespaces."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest

LIB = Path(__file__).resolve().parents[2] / "launch/lib"
STREAM = LIB.parents[1] / "tests/benchmarks/bench/stream.py"
CLUSTER = [sys.executable, LIB / "cluster.py"]


def run(*arguments, **options):
    return subprocess.run(
        [*CLUSTER, *arguments], capture_output=True, text=True, timeout=120, **options
    )


def processes_with(mark):
    """Those that inherited the variable MARK with this value."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if f"MARK={mark}".encode() in path.read_bytes():
                found.append(path.parent.name)
    return found


def machine():
    return {
        "links": sorted(Path("/sys/class/net").iterdir()),
        "namespaces": sorted(Path("/run/netns").glob("*")),
        "mounts": Path("/proc/self/mounts").read_text(),
        "hosts": Path("/etc/hosts").read_text(),
        "name": os.uname().nodename,
    }


@pytest.fixture(autouse=True)
def mark(monkeypatch):
    """Checks that every test leaves the machine as it was."""
    before, value = machine(), uuid.uuid4().hex
    monkeypatch.setenv("MARK", value)
    yield value
    assert processes_with(value) == []
    assert machine() == before


def start_sleepers():
    command = [*CLUSTER, "--hosts", "2", "sh", "-c", "echo up; exec sleep 300"]
    job = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    assert [job.stdout.readline(), job.stdout.readline()] == ["up\n"] * 2
    return job


def test_ranks_fill_distinct_hosts_in_order():
    script = "echo $OMPI_COMM_WORLD_RANK $(hostname) $(readlink /proc/self/ns/net)"
    result = run("--hosts", "3", "--ranks-per-host", "2", "sh", "-c", script)
    ranks = sorted(line.split() for line in result.stdout.splitlines())
    assert [host for _, host, _ in ranks] == [f"host{rank // 2}" for rank in range(6)]
    assert len({(host, network) for _, host, network in ranks}) == 3
    assert (
        len({network for *_, network in ranks} - {str(Path("/proc/self/ns/net").readlink())}) == 3
    )


def test_both_ends_of_each_link_are_shaped():
    script = "tc qdisc show dev eth0; nsenter -t 1 -n tc qdisc show dev $(hostname)"
    lines = run("--hosts", "2", "--rate", "0.25Gbit", "sh", "-c", script).stdout.splitlines()
    assert len(lines) == 4
    assert all("tbf" in line and "rate 250Mbit" in line for line in lines)


def test_neither_end_of_an_unshaped_link_is_shaped():
    script = "tc qdisc show dev eth0; nsenter -t 1 -n tc qdisc show dev $(hostname)"
    lines = run("--hosts", "2", "--unshaped", "sh", "-c", script).stdout.splitlines()
    assert [line.split()[1] for line in lines] == ["noqueue"] * 4


def test_no_route_leads_out_of_the_cluster():
    result = run("--hosts", "1", "ip", "route")
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["10.77.0.0/24"]


def test_counters_show_which_links_carried_the_bytes():
    size = 8 << 20
    script = f"""
        case $(hostname) in
          host1) "$0" "$1" receive >/run/port ;;
          host2) until [ -s /run/port ]; do sleep 0.1; done
                 "$0" "$1" send host1 $(cat /run/port) {size} 1 ;;
        esac"""
    result = run("--hosts", "3", "--counters", "sh", "-c", script, sys.executable, STREAM)
    assert result.returncode == 0, result.stderr
    rows = [line.replace(",", "").split() for line in result.stderr.splitlines()[-3:]]
    streams = {host: (int(sent) // size, int(received) // size) for host, sent, received in rows}
    assert streams == {"host0": (0, 0), "host1": (0, 1), "host2": (1, 0)}


def test_the_job_has_the_callers_folder_streams_and_status(tmp_path):
    folder = tmp_path / "a folder"
    folder.mkdir()
    script = 'if [ $(hostname) = host0 ]; then cat; else echo "$0" >made; fi'
    result = run("--hosts", "2", "sh", "-c", script, "it's $HOME", cwd=folder, input="typed")
    assert (result.returncode, result.stdout) == (0, "typed")
    assert (folder / "made").read_text() == "it's $HOME\n"
    assert run("--hosts", "2", "sh", "-c", "[ $(hostname) = host0 ] || exit 7").returncode == 7


def test_a_process_that_the_job_leaves_is_ended(mark):
    result = run("--hosts", "2", "sh", "-c", "setsid -f sleep 300 </dev/null >/dev/null 2>&1")
    assert (result.returncode, processes_with(mark)) == (0, [])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_every_rank(mark, number):
    with start_sleepers() as job:
        assert len(processes_with(mark)) > 2
        job.send_signal(number)
        assert (job.wait(60), processes_with(mark)) == (128 + number, [])


def test_ranks_do_not_outlive_a_killed_launcher(mark):
    with start_sleepers() as job:
        job.kill()
    deadline = time.monotonic() + 60
    while processes_with(mark) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert processes_with(mark) == []


def test_two_clusters_run_at_once():
    with start_sleepers() as first:
        second = run("--hosts", "2", "hostname")
        still_running = first.poll() is None
        first.terminate()
    assert (sorted(second.stdout.split()), still_running) == (["host0", "host1"], True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--hosts 0 true", "'0' is not a positive"),
        ("--hosts 251 true", "at most 250"),
        ("--hosts 2 --rate 400mbps true", "'400mbps' is not a rate"),
        ("--hosts 2", "name a command"),
    ],
)
def test_a_bad_argument_is_named(arguments, cause):
    result = run(*arguments.split())
    assert result.returncode == 2
    assert cause in result.stderr


def test_launch_mpirun_runs_doctor_which_finds_the_slow_host():
    throttle = "tc qdisc change dev eth0 root tbf rate 100mbit burst 256k latency 50ms"
    script = f"[ $OMPI_COMM_WORLD_RANK != 2 ] || {throttle}; exec weightcast doctor --json"
    job = ["--host", "host0,host1,host2", "--ranks-per-node", "1", "--no-gpu", "--", "sh", "-c"]
    launcher = ["env", "NCCL_DEBUG=WARN", LIB.parent / "mpirun"]
    result = run("--hosts", "3", "--login", *launcher, *job, script)
    assert result.returncode == 0, result.stderr
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    seen = [(it["host"], it["variables"]["NCCL_DEBUG"]) for it in lines if it["kind"] == "rank"]
    assert seen == [(f"host{rank}", "WARN") for rank in range(3)]
    links = [it for it in lines if it["kind"] == "link"]
    assert [(it["from"], it["between_hosts"]) for it in links] == [(i, True) for i in range(3)]
    assert links[2]["bytes_per_second"] < 120e6 / 8
    assert any("from rank 2 on host2 to rank 0" in it.get("message", "") for it in lines)


def test_launch_mpirun_numbers_ranks_node_by_node_and_gives_each_a_gpu():
    launcher = ["env", "CUDA_VISIBLE_DEVICES=4,5", LIB.parent / "mpirun", "--host", "host0,host1"]
    script = "echo $OMPI_COMM_WORLD_RANK $(hostname) $CUDA_VISIBLE_DEVICES"
    job = ["--ranks-per-node", "2", "--", "sh", "-c", script]
    result = run("--hosts", "2", "--login", *launcher, *job)
    expected = ["0 host0 4", "1 host0 5", "2 host1 4", "3 host1 5"]
    assert sorted(result.stdout.splitlines()) == expected, result.stderr
