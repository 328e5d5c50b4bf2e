"""Counts the instructions and bytes of launches, and predicts their time on an H100 from them.

Usage: benchmark_launches | count.py OBJECT, where OBJECT has the kernels' code for sm_90.
docs/gpu.md explains the columns.
"""

import itertools
import json
import subprocess
import sys
from collections import Counter
from typing import Any

import numpy as np
from machine import SECTOR, WARP, Block, Instruction, Memory, parse
from opcodes import OPCODES

# An H100 SXM has 132 multiprocessors at up to 1.98 GHz. Each issues an instruction for 128 threads
# in a cycle, but has integer units for only 64.
INSTRUCTIONS_PER_SECOND = 132 * 128 * 1.98e9
BYTES_PER_SECOND = 3.0e12  # read and written together: 90% of the memory's peak
ROW = "{:<36}{:>14}{:>14}{:>14}{:>14}"


def output_of(*command: str, given: str | None = None) -> str:
    try:
        return subprocess.run(
            command, input=given, stdout=subprocess.PIPE, text=True, check=True
        ).stdout
    except FileNotFoundError:
        sys.exit(f"{command[0]} is not on PATH; docs/gpu.md says where to get it")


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
    issued: Counter[str] = Counter()
    for index in range(launch["blocks"]):
        block = Block(index, launch["blocks"], bytes.fromhex(launch["argument"]), memory)
        issued += block.run(program, OPCODES)
    if [memory.region(address).hex() for address in launch["addresses"]] != launch["after"]:
        sys.exit(f"{launch['name']}: the machine code left other bytes than the host did")
    return issued.total(), SECTOR * sum(map(len, memory.sectors.values()))


def main(path: str) -> None:
    np.seterr(all="ignore")  # idle threads compute on whatever their registers hold
    kernels = kernels_in(path)
    print("The counts are exact. The time is a prediction, and nothing here ran on a GPU.")
    print(ROW.format("", "Instructions", "Instructions", "Bytes", "Time, in"))
    print(ROW.format("", "for 16 bytes", "an element", "an element", "device copies"))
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
        print(ROW.format(name, *(f"{count:.1f}" for count in counts), f"{best:.2f}-{worst:.2f}"))


if __name__ == "__main__":
    main(sys.argv[1])
