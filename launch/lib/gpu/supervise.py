"""Usage: supervise.py COMMAND...

Runs COMMAND, and has its status. When COMMAND exits, when this gets SIGTERM, or when its parent
dies, it ends every process that COMMAND started, in whatever session.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
# SIGTERM comes first, so that mpirun and Ninja remove their files.
SECONDS_AFTER = {signal.SIGTERM: 2, signal.SIGKILL: 3}


def descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        with contextlib.suppress(OSError, IndexError):
            parent = Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()[1]
            children.setdefault(int(parent), []).append(int(name))
    found = [os.getpid()]
    for process in found:
        found += children.get(process, [])
    return found[1:]


def has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def end_descendants() -> None:
    for number, seconds in SECONDS_AFTER.items():
        deadline, signalled = time.monotonic() + seconds, set[int]()
        while has_children() and time.monotonic() < deadline:
            for process in set(descendants()) - signalled:
                signalled.add(process)
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, number)
            time.sleep(0.05)
    if has_children():
        print(f"These processes did not end on SIGKILL: {descendants()}")


def main(command: list[str]) -> int:
    stops: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stops.append(number))
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans then stay among the descendants
    prctl(PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
    try:
        child = subprocess.Popen(command)
    except OSError as error:
        print(f"{command[0]} could not start: {error}")
        return 127
    while (status := child.poll()) is None and not stops:
        time.sleep(0.05)
    end_descendants()
    status = -stops[0] if status is None else status
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
