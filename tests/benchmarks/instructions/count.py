"""Counts the instructions and bytes of launches, and predicts their time on an H100 from them.

Usage: benchmark_launches | count.py OBJECT, where OBJECT has the kernels' code for sm_90.

An interpreter runs every thread of each launch through the compiled machine code. It fails on a
misaligned or stray access, and unless memory ends up as the host computes it. To add a launch, call
`record` in launches.cpp. An instruction that the interpreter does not know belongs in opcodes.py.

Instructions  are those that warps issue, times 32, with each block's set-up and reduction.
Bytes         are those of the distinct 32-byte sectors that are read, plus those that are written.
Time          is the longer of the memory's time and the instructions', in device copies, at the
              full and at half the rate of issue. It leaves out latency, the cost of a launch, and
              how well the caches merge scattered sectors, so it is a lower bound.
"""

import itertools
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from machine import SECTOR, WARP, Block, Instruction, Memory, parse
from opcodes import OPCODES

sys.path.append(str(Path(__file__).resolve().parents[1]))
from bench.table import print_table

# An H100 SXM has 132 multiprocessors at up to 1.98 GHz. Each issues an instruction for 128 threads
# in a cycle, but has integer units for only 64.
INSTRUCTIONS_PER_SECOND = 132 * 128 * 1.98e9
BYTES_PER_SECOND = 3.0e12  # read and written together: 90% of the memory's peak
TITLES = (
    "Launch".ljust(36),
    "Instructions/16 bytes",
    "Instructions/element",
    "Bytes/element",
    "Time in copies",
)


def output_of(*command: str, given: str | None = None) -> str:
    try:
        return subprocess.run(
            command, input=given, stdout=subprocess.PIPE, text=True, check=True
        ).stdout
    except FileNotFoundError:
        sys.exit(f"{command[0]} is not on PATH; docs/contributing.md says where to get it")


def kernels_in(path: str) -> dict[str, list[Instruction]]:
    """The program of each kernel, by the name of its function."""
    listing = output_of("c++filt", given=output_of("cuobjdump", "-sass", "-arch", "sm_90", path))
    functions = listing.split("Function : ")[1:]
    if not functions:
        sys.exit(f"{path} has no code for sm_90; add 90 to CMAKE_CUDA_ARCHITECTURES")
    return {function.partition("\n")[0]: parse(function) for function in functions}


def execute(launch: dict[str, Any], kernels: dict[str, list[Instruction]]) -> tuple[int, int]:
    """Returns the instructions that warps issued, and the bytes of the sectors that they moved."""
    (program,) = (code for name, code in kernels.items() if f"({launch['kernel']})" in name)
    memory = Memory(
        dict(zip(launch["addresses"], map(bytes.fromhex, launch["before"]), strict=True))
    )
    issued = 0
    for index in range(launch["blocks"]):
        block = Block(index, launch["blocks"], bytes.fromhex(launch["argument"]), memory)
        issued += block.run(program, OPCODES)
    if [memory.region(address).hex() for address in launch["addresses"]] != launch["after"]:
        sys.exit(f"{launch['name']}: the machine code left other bytes than the host did")
    return issued, SECTOR * sum(map(len, memory.sectors.values()))


def rows(kernels: dict[str, list[Instruction]]) -> Iterator[tuple[str, ...]]:
    """One row for each name among the launches on standard input."""
    for name, group in itertools.groupby(map(json.loads, sys.stdin), lambda it: it["name"]):
        launches = list(group)
        issued, moved = map(sum, zip(*(execute(it, kernels) for it in launches), strict=True))
        instructions = issued * WARP
        elements, copied = launches[0]["elements"], launches[0]["copied_bytes"]
        best, worst = (
            max(moved, cycles * instructions / INSTRUCTIONS_PER_SECOND * BYTES_PER_SECOND)
            / (2 * copied)
            for cycles in (1, 2)
        )
        counts = (instructions * 16 / copied, instructions / elements, moved / elements)
        yield name, *(f"{count:.1f}" for count in counts), f"{best:.2f}-{worst:.2f}"


def main(path: str) -> None:
    np.seterr(all="ignore")  # idle threads compute on whatever their registers hold
    kernels = kernels_in(path)
    print("The counts are exact. The time is a prediction, and nothing here ran on a GPU.\n")
    print_table(TITLES, rows(kernels))


if __name__ == "__main__":
    main(sys.argv[1])
