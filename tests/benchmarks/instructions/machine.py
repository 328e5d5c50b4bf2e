"""Runs a kernel's sm_90 machine code, a block at a time, with an array element for each thread.

It counts what a GPU would issue, and fails on an access that is misaligned or out of bounds.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

# A numpy array. Its element type varies with the instruction.
Array: TypeAlias = Any
Opcode: TypeAlias = Callable[..., None]

THREADS = 256
WARP = 32
SECTOR = 32
LOW = np.uint64(0xFFFF_FFFF)
THREAD = np.arange(THREADS, dtype=np.uint64)
SHARED_BYTES = 48 << 10
STACK_BYTES = 1024
STACK_POINTER_AT = 0x28  # in the constant bank
ARGUMENT_AT = 0x210
LINE = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@(\S+) )?(\S+?)(?: ([^;]*?))?\s*;")
REGISTER = re.compile(r"(U?R)(\d+)")


@dataclass
class Instruction:
    guard: str
    name: str
    flags: list[str]
    operands: list[str]

    def __str__(self) -> str:
        return f"{'.'.join([self.name, *self.flags])} {', '.join(self.operands)}"


def parse(listing: str) -> list[Instruction]:
    """The instructions in cuobjdump's listing of one kernel. Each takes 16 bytes."""
    program = []
    for guard, opcode, operands in LINE.findall(listing.replace(".reuse", "")):
        name, *flags = opcode.split(".")
        program.append(Instruction(guard or "PT", name, flags, re.findall(r"[^, ]+", operands)))
    return program


def full(value: int | np.integer[Any]) -> Array:
    return np.full(THREADS, value, np.uint64)


def by_warp(values: Array) -> Array:
    return values.reshape(-1, WARP)


def any_in_warp(mask: Array) -> Array:
    return by_warp(mask).any(axis=1).repeat(WARP)


class Memory:
    """Regions of bytes by their addresses. It remembers which sectors were read and written."""

    def __init__(self, regions: dict[int, bytes]) -> None:
        starts = sorted(regions)
        sizes = np.array([len(regions[start]) for start in starts])
        self.starts = np.array(starts)
        self.ends = self.starts + sizes
        self.offsets = np.cumsum(sizes) - sizes
        self.data = np.frombuffer(b"".join(regions[start] for start in starts), np.uint8).copy()
        self.sectors: dict[str, set[int]] = {"read": set(), "written": set()}

    def indices(self, addresses: Array, size: int, how: str) -> Array:
        addresses = addresses.astype(np.int64)
        region = np.searchsorted(self.starts, addresses, side="right") - 1
        if (addresses % size).any():
            raise RuntimeError("an access is misaligned")
        if (region < 0).any() or (addresses + size > self.ends[region]).any():
            raise RuntimeError("an access is out of bounds")
        self.sectors[how].update((addresses // SECTOR).tolist())
        return (addresses - self.starts[region] + self.offsets[region])[:, None] + np.arange(size)

    def region(self, start: int) -> bytes:
        index = np.searchsorted(self.starts, start)
        return bytes(self.data[self.offsets[index] :][: self.ends[index] - start])


class Block:
    """The state of one block. Values are 32 bits wide, in arrays of 64."""

    def __init__(self, index: int, blocks: int, argument: bytes, memory: Memory) -> None:
        constants = bytearray(ARGUMENT_AT) + argument + bytes(8)
        constants[:24] = np.array([THREADS, 1, 1, blocks, 1, 1], np.uint32).tobytes()
        constants[STACK_POINTER_AT : STACK_POINTER_AT + 4] = np.uint32(STACK_BYTES).tobytes()
        self.memory = memory
        self.constants = Memory({0: bytes(constants)})
        self.shared = Memory({0: b"\xff" * SHARED_BYTES})
        self.stacks = Memory({0: b"\xff" * (STACK_BYTES * THREADS)})
        lane = THREAD % WARP
        zeros = ("RZ", "URZ", "SRZ", "SR_CgaCtaId", "SR_TID.Y", "SR_TID.Z")
        self.values = {name: full(0) for name in zeros} | {
            "SR_TID.X": THREAD,
            "SR_CTAID.X": full(index),
            "SR_LANEID": lane,
            "SR_LTMASK": (1 << lane) - 1,
            "PT": full(1),
            "UPT": full(1),
        }
        self.next = np.zeros(THREADS, np.int64)  # each thread's instruction
        self.live = np.ones(THREADS, bool)
        self.active: Array = self.live
        self.members: dict[str, Array] = {}  # of each convergence barrier

    def get(self, operand: str) -> Array:
        """An integer. A negated one may be 2^32, which is how it carries."""
        if operand in self.values:
            return self.values[operand]
        if re.fullmatch(r"-?0x\w+", operand):
            return full(int(operand, 16) & int(LOW))
        if operand[0] in "-~":
            return (self.get(operand[1:]) ^ LOW) + np.uint64(operand[0] == "-")
        if not re.fullmatch(r"U?[RP]\d+", operand):
            raise NotImplementedError(f"the operand {operand} is unknown")
        return full(0xDEAD_BEEF)  # it has never been written

    def get_pair(self, operand: str) -> Array:
        if re.fullmatch(r"-?0x\w+", operand):
            return full(int(operand, 16) % 2**64)
        if operand[0] == "-":
            return -self.get_pair(operand[1:])
        return self.get(operand) | (self.get(following(operand, 1)) << 32)

    def test(self, predicate: str) -> Array:
        return (self.get(predicate.lstrip("!")) != 0) != predicate.startswith("!")

    def set(self, register: str, value: Array) -> None:
        if register not in ("RZ", "URZ", "PT", "UPT"):
            value = value.astype(np.uint64) & LOW
            self.values[register] = np.where(self.active, value, self.get(register))

    def set_pair(self, register: str, value: Array) -> None:
        self.set(register, value)
        self.set(following(register, 1), value >> 32)

    def ready(self, instruction: Instruction, here: Array) -> Array:
        """Those of the threads at an instruction that need not wait for others."""
        elsewhere = self.live & ~here
        if instruction.name == "BAR":
            return here & ~elsewhere.any()
        if instruction.name == "BSYNC":
            return here & ~any_in_warp(elsewhere & self.members[instruction.operands[0]])
        if instruction.name == "WARPSYNC" or "DIV" in instruction.flags:
            masks = [it for it in instruction.operands if REGISTER.match(it)]
            mask = self.get(masks[0]) if masks else full(LOW)
            absent = (by_warp(elsewhere) << np.arange(WARP, dtype=np.uint64)).sum(axis=1)
            return here & (mask & absent.repeat(WARP) == 0)
        return here

    def run(self, program: list[Instruction], opcodes: dict[str, Opcode]) -> int:
        """Returns how many instructions the warps issued. The hindmost threads go first."""
        issued = 0
        while self.live.any():
            for index in np.unique(self.next[self.live]):
                instruction = program[index]
                if (ready := self.ready(instruction, self.live & (self.next == index))).any():
                    break
            else:
                raise RuntimeError("all threads wait for one another")
            issued += int(by_warp(ready).any(axis=1).sum())
            self.next[ready] += 1
            self.active = ready & self.test(instruction.guard)
            if self.active.any():
                # The uniform instructions work as the others do, on registers of their own.
                opcode = opcodes.get(instruction.name) or opcodes.get(
                    instruction.name.removeprefix("U")
                )
                try:
                    if opcode is None:
                        raise NotImplementedError("add this instruction to opcodes.py")
                    opcode(self, instruction.flags, *instruction.operands)
                except Exception as error:
                    error.add_note(f"at {index * 16:#x}: {instruction}")
                    raise
        return issued


def following(register: str, steps: int) -> str:
    match = REGISTER.fullmatch(register)
    return f"{match[1]}{int(match[2]) + steps}" if match else register
