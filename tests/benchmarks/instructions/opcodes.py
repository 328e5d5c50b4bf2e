"""What the sm_90 instructions in the kernels do.

NVIDIA lists the opcodes but not their meaning. So count.py trusts a run only if it leaves the very
bytes that the host computed.
"""

import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from machine import (
    LOW,
    STACK_BYTES,
    THREAD,
    THREADS,
    WARP,
    Array,
    Block,
    Memory,
    Opcode,
    any_in_warp,
    by_warp,
    following,
    full,
)

OPCODES: dict[str, Opcode] = {}
COMPARISONS = {
    name.upper(): getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
JOINS = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}
REDUCTIONS = {"ADD": np.add, "SUM": np.add, "OR": np.bitwise_or, "MAX": np.maximum}
SIZES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}
LANE = THREAD % WARP


def opcode(*names: str) -> Callable[[Opcode], Opcode]:
    """Registers a function of the block, the opcode's flags and its operands."""

    def register(function: Opcode) -> Opcode:
        OPCODES.update(dict.fromkeys(names, function))
        return function

    return register


def chosen(table: Mapping[str, Any], flags: list[str], default: Any = None) -> Any:
    return next((table[flag] for flag in flags if flag in table), default)


def as_number(bits: Array, flags: list[str]) -> Array:
    bits = bits.astype(np.uint32)
    return (bits if "U32" in flags else bits.view(np.int32)).astype(np.int64)


def is_predicate(operand: str) -> bool:
    return re.fullmatch(r"!?U?P[T\d]", operand) is not None


def split_carries(operands: Sequence[str]) -> tuple[Sequence[str], Sequence[str], Sequence[str]]:
    """The predicates that an instruction writes, its sources, and the predicates that it reads."""
    sources = [i for i, operand in enumerate(operands) if not is_predicate(operand)]
    return operands[: sources[0]], [operands[i] for i in sources], operands[sources[-1] + 1 :]


def add(
    block: Block,
    to: str,
    terms: Iterable[Array],
    carries_out: Sequence[str],
    carries_in: Sequence[str],
) -> None:
    total = sum(terms) + sum(block.test(carry).astype(np.uint64) for carry in carries_in)
    for index, carry in enumerate(carries_out):
        block.set(carry, total >> 32 > index)
    block.set(to, total)


def look_up(table: str, a: Array, b: Array, c: Array) -> Array:
    terms = (
        (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        for row in range(8)
        if int(table, 16) >> row & 1
    )
    return sum(terms, full(0)) & LOW


# Control


@opcode("NOP", "YIELD", "BAR", "BSYNC", "WARPSYNC", "DEPBAR")
def wait(_block: Block, _flags: list[str], *_operands: str) -> None:
    """`Block.ready` has done the waiting."""


@opcode("BSSY")
def open_barrier(block: Block, _flags: list[str], barrier: str, _target: str) -> None:
    others = block.members.get(barrier, False) & ~any_in_warp(block.active)
    block.members[barrier] = others | block.active


@opcode("BREAK")
def leave_barrier(block: Block, _flags: list[str], *operands: str) -> None:
    leaving = block.active & block.test(operands[0] if len(operands) > 1 else "PT")
    block.members[operands[-1]] &= ~leaving


@opcode("BRA", "CALL")
def branch(block: Block, flags: list[str], *operands: str) -> None:
    if "DIV" not in flags:  # that one is for a warp that has not converged
        taken = block.active & block.test(operands[0] if len(operands) > 1 else "PT")
        block.next[taken] = int(operands[-1], 16) // 16


@opcode("RET")
def return_from_call(block: Block, _flags: list[str], register: str, _base: str) -> None:
    block.next[block.active] = block.get(register)[block.active] // 16


@opcode("EXIT")
def end(block: Block, _flags: list[str]) -> None:
    block.live = block.live & ~block.active


# Integers


@opcode("MOV", "S2R", "S2UR", "R2UR")
def move(block: Block, _flags: list[str], to: str, source: str) -> None:
    block.set(to, block.get(source))


@opcode("CS2R")
def move_pair(block: Block, _flags: list[str], to: str, source: str) -> None:
    block.set_pair(to, block.get_pair(source))


@opcode("SEL")
def select(block: Block, _flags: list[str], to: str, a: str, b: str, predicate: str) -> None:
    block.set(to, np.where(block.test(predicate), block.get(a), block.get(b)))


@opcode("IADD3", "VIADD")
def add_three(block: Block, _flags: list[str], to: str, *operands: str) -> None:
    carries_out, sources, carries_in = split_carries(operands)
    add(block, to, map(block.get, sources), carries_out, carries_in)


@opcode("IMAD")
def multiply_add(block: Block, flags: list[str], to: str, *operands: str) -> None:
    carries_out, (a, b, c), carries_in = split_carries(operands)
    product = (as_number(block.get(a), flags) * as_number(block.get(b), flags)).astype(np.uint64)
    if "WIDE" not in flags and "HI" not in flags:
        add(block, to, [product & LOW, block.get(c)], carries_out, carries_in)
        return
    total = product + block.get_pair(c) + sum(block.test(it).astype(np.uint64) for it in carries_in)
    for carry in carries_out:
        block.set(carry, total < product)
    if "HI" in flags:
        block.set(to, total >> 32)
    else:
        block.set_pair(to, total)


@opcode("LEA")
def shift_add(block: Block, flags: list[str], to: str, *operands: str) -> None:
    carries_out, (a, b, *high, shift), carries_in = split_carries(operands)
    wide = block.get(a) & LOW | (block.get(high[0]) << 32 if high else 0)
    if "SX32" in flags:
        wide = as_number(wide, []).astype(np.uint64)
    shifted = wide << block.get(shift) >> (32 if "HI" in flags else 0)
    add(block, to, [shifted & LOW, block.get(b)], carries_out, carries_in)


@opcode("SHF")
def funnel_shift(block: Block, flags: list[str], to: str, low: str, shift: str, high: str) -> None:
    width = 64 if {"U64", "S64"} & set(flags) else 32
    bits = block.get(shift) % width if "W" in flags else np.minimum(block.get(shift), width)
    wide = block.get(low) | block.get(high) << 32
    if {"S32", "S64"} & set(flags):
        wide, bits = wide.view(np.int64), bits.view(np.int64)
    wide = wide << bits if "L" in flags else wide >> bits
    block.set(to, wide >> 32 if "HI" in flags else wide)


@opcode("LOP3")
def logic(block: Block, _flags: list[str], *operands: str) -> None:
    *nonzero, to, a, b, c, table, _ = operands
    result = look_up(table, block.get(a), block.get(b), block.get(c))
    for predicate in nonzero:
        block.set(predicate, result != 0)
    block.set(to, result)


@opcode("PLOP3")
def predicate_logic(
    block: Block,
    _flags: list[str],
    to: str,
    _second: str,
    a: str,
    b: str,
    c: str,
    table: str,
    _second_table: str,
) -> None:
    block.set(to, look_up(table, *(block.test(it).astype(np.uint64) for it in (a, b, c))) & 1)


@opcode("P2R")
def save_predicates(
    block: Block, _flags: list[str], to: str, _all: str, others: str, mask: str
) -> None:
    bits = sum(block.test(f"P{index}").astype(np.uint64) << index for index in range(7))
    block.set(to, block.get(others) & ~block.get(mask) | bits & block.get(mask))


@opcode("PRMT")
def permute(block: Block, _flags: list[str], to: str, low: str, selectors: str, high: str) -> None:
    source = block.get(low) | block.get(high) << 32
    result = full(0)
    for index in range(4):
        selector = block.get(selectors) >> 4 * index
        byte = source >> 8 * (selector & 7) & 0xFF
        result |= np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * index
    block.set(to, result)


@opcode("ISETP")
def compare(
    block: Block,
    flags: list[str],
    to: str,
    _second: str,
    a: str,
    b: str,
    joined: str,
    low_halves: str | None = None,
) -> None:
    a, b = as_number(block.get(a), flags), as_number(block.get(b), flags)
    result = chosen(COMPARISONS, flags)(a, b)
    if low_halves:
        result = np.where(a == b, block.test(low_halves), result)
    block.set(to, chosen(JOINS, flags)(result, block.test(joined)))


@opcode("VIMNMX", "VIADDMNMX")
def least_or_most(block: Block, flags: list[str], to: str, *operands: str) -> None:
    *terms, other, wants_least = operands
    a, b = as_number(sum(map(block.get, terms)), flags), as_number(block.get(other), flags)
    block.set(to, np.where(block.test(wants_least), np.minimum(a, b), np.maximum(a, b)))


@opcode("FLO")
def highest_bit(block: Block, flags: list[str], to: str, source: str) -> None:
    length = np.frexp(block.get(source).astype(float))[1]
    block.set(to, np.where(length == 0, -1, 32 - length if "SH" in flags else length - 1))


# Warps


@opcode("VOTE", "VOTEU")
def vote(block: Block, flags: list[str], *operands: str) -> None:
    *ballot, outcome, predicate = operands
    ayes = block.active & block.test(predicate)
    for register in ballot:
        block.set(register, by_warp(ayes << LANE).sum(axis=1).repeat(WARP))
    block.set(outcome, ~any_in_warp(block.active & ~ayes) if "ALL" in flags else any_in_warp(ayes))


@opcode("REDUX")
def reduce_in_warp(block: Block, flags: list[str], to: str, source: str) -> None:
    terms = by_warp(np.where(block.active, block.get(source), 0))
    block.set(to, chosen(REDUCTIONS, flags).reduce(terms, axis=1).repeat(WARP))


@opcode("SHFL")
def shuffle(
    block: Block, flags: list[str], in_range: str, to: str, source: str, offset: str, bounds: str
) -> None:
    offset, segment = block.get(offset) % WARP, block.get(bounds) >> 8 & 31
    bound = LANE & segment | block.get(bounds) & 31 & ~segment
    lanes = {"IDX": LANE & segment | offset & ~segment, "BFLY": LANE ^ offset}
    lane = chosen(lanes | {"DOWN": LANE + offset, "UP": LANE - offset}, flags)
    is_valid = lane.view(np.int64) >= bound.view(np.int64) if "UP" in flags else lane <= bound
    value = block.get(source)[THREAD - LANE + np.where(is_valid, lane, LANE)]
    block.set(in_range, is_valid)
    block.set(to, value)


# Memory


def place(block: Block, space: str, operand: str) -> tuple[Memory, Array]:
    """The memory that an operand names, and the address in it of each active thread."""
    address = full(0)
    for term in re.findall(r"\[([^]]*)\]", operand)[-1].split("+"):
        is_pair = term.endswith(".64") or term[0] == "-"
        address = address + (block.get_pair if is_pair else block.get)(term.removesuffix(".64"))
    if space == "stacks":
        address += THREAD * STACK_BYTES
    if space != "memory":
        address &= LOW
    return getattr(block, space), address[block.active]


def registers_as_bytes(block: Block, first: str, size: int) -> Array:
    lanes = [block.get(following(first, i))[block.active] for i in range(max(size // 4, 1))]
    return np.stack(lanes, axis=1).astype(np.uint32).view(np.uint8)[:, :size]


def loader(space: str) -> Opcode:
    def load(block: Block, flags: list[str], to: str, operand: str) -> None:
        size = chosen(SIZES, flags, 4)
        memory, addresses = place(block, space, operand)
        loaded = memory.data[memory.indices(addresses, size, "read")]
        kind = "i" if {"S8", "S16"} & set(flags) else "u"
        for index, lane in enumerate(loaded.view(f"{kind}{min(size, 4)}").T):
            values = np.zeros(THREADS, np.int64)
            values[block.active] = lane
            block.set(following(to, index), values)

    return load


def storer(space: str) -> Opcode:
    def store(block: Block, flags: list[str], operand: str, source: str) -> None:
        size = chosen(SIZES, flags, 4)
        memory, addresses = place(block, space, operand)
        indices = memory.indices(addresses, size, "written")
        memory.data[indices] = registers_as_bytes(block, source, size)

    return store


for suffix, name in {"": "memory", "G": "memory", "S": "shared", "L": "stacks"}.items():
    OPCODES[f"LD{suffix}"], OPCODES[f"ST{suffix}"] = loader(name), storer(name)
OPCODES["LDC"] = loader("constants")


@opcode("REDG")
def reduce_in_memory(block: Block, flags: list[str], operand: str, source: str) -> None:
    size = chosen(SIZES, flags, 4)
    combine = chosen(REDUCTIONS, flags)
    memory, addresses = place(block, "memory", operand)
    terms = registers_as_bytes(block, source, size).view(f"u{size}")
    for at, term in zip(memory.indices(addresses, size, "written"), terms, strict=True):
        memory.data[at] = combine(memory.data[at].view(term.dtype), term).view(np.uint8)


# Floats


def real(block: Block, operand: str) -> Array:
    if operand[0] == "-":
        return -real(block, operand[1:])
    if operand[0] == "|":
        return abs(real(block, operand.strip("|")))
    if re.match("U?R", operand):
        return block.get(operand).astype(np.uint32).view(np.float32)
    return np.full(THREADS, float(operand.replace("QNAN", "nan")), np.float32)


def set_real(block: Block, to: str, value: Array) -> None:
    block.set(to, value.astype(np.float32).view(np.uint32))


@opcode("FADD")
def add_floats(block: Block, _flags: list[str], to: str, a: str, b: str) -> None:
    set_real(block, to, real(block, a) + real(block, b))


@opcode("FMUL")
def multiply_floats(block: Block, _flags: list[str], to: str, a: str, b: str) -> None:
    set_real(block, to, real(block, a) * real(block, b))


@opcode("I2F", "I2FP")
def integer_to_float(block: Block, flags: list[str], to: str, source: str) -> None:
    if "U64" in flags:
        exact = block.get_pair(source)
    else:
        exact = (
            block.get(source) & 0xFFFF if "U16" in flags else as_number(block.get(source), flags)
        )
    value = exact.astype(np.float32)
    if "RP" in flags:  # rounds up
        value = np.where(value < exact, np.nextafter(value, np.float32("inf")), value)
    set_real(block, to, value)


@opcode("F2I")
def float_to_integer(block: Block, flags: list[str], to: str, source: str) -> None:
    value = (np.trunc if "TRUNC" in flags else np.rint)(real(block, source))
    if "U64" in flags:
        block.set_pair(to, value.astype(np.uint64))
    else:
        limits = np.iinfo(np.uint32 if "U32" in flags else np.int32)
        block.set(to, np.nan_to_num(value.astype(float)).clip(limits.min, limits.max).astype(int))


@opcode("MUFU")
def approximate(block: Block, flags: list[str], to: str, source: str) -> None:
    set_real(block, to, chosen({"RCP": np.reciprocal}, flags)(real(block, source)))


@opcode("FFMA")
def fused_multiply_add(block: Block, flags: list[str], to: str, a: str, b: str, c: str) -> None:
    if {"RM", "RP", "RZ"} & set(flags):
        raise NotImplementedError("only rounding to nearest is known")
    set_real(block, to, real(block, a).astype(np.longdouble) * real(block, b) + real(block, c))


@opcode("FCHK")
def needs_long_division(block: Block, _flags: list[str], to: str, a: str, b: str) -> None:
    """NVIDIA does not give its bounds. These are safe for the short form."""
    magnitudes = np.abs([real(block, a), real(block, b)])
    block.set(to, ~((magnitudes > 2.0**-50) & (magnitudes < 2.0**50)).all(axis=0))


@opcode("FMNMX")
def least_or_most_float(
    block: Block, _flags: list[str], to: str, a: str, b: str, wants_least: str
) -> None:
    a, b = real(block, a), real(block, b)
    set_real(block, to, np.where(block.test(wants_least), np.fmin(a, b), np.fmax(a, b)))


@opcode("FSEL")
def select_float(block: Block, _flags: list[str], to: str, a: str, b: str, predicate: str) -> None:
    set_real(block, to, np.where(block.test(predicate), real(block, a), real(block, b)))


@opcode("FSETP")
def compare_floats(
    block: Block, flags: list[str], to: str, _second: str, a: str, b: str, joined: str
) -> None:
    a, b = real(block, a), real(block, b)
    is_unordered = np.isnan(a) | np.isnan(b)
    result = np.where(is_unordered, flags[0].endswith("U"), COMPARISONS[flags[0][:2]](a, b))
    block.set(to, chosen(JOINS, flags)(result, block.test(joined)))


def narrowed(values: Array, flags: list[str]) -> Array:
    """The bits of the nearest values in the format that the flags name, ties to even."""
    if "F16" in flags:
        return values.astype(np.float16).view(np.uint16).astype(np.uint64)
    bits = values.view(np.uint32).astype(np.uint64)
    if "BF16" in flags:
        return bits + 0x7FFF + (bits >> 16 & 1) >> 16
    magnitudes = np.minimum(np.abs(values), 448)  # E4M3, saturated
    exponents = np.frexp(np.maximum(magnitudes, 2.0**-6))[1]
    codes = np.rint(np.ldexp(magnitudes, 4 - exponents)) + 8 * (exponents + 5)
    return codes.astype(np.uint64) | bits >> 31 << 7


@opcode("F2F")
def narrow(block: Block, flags: list[str], to: str, source: str) -> None:
    block.set(to, narrowed(real(block, source), flags))


@opcode("F2FP")
def narrow_pair(
    block: Block, flags: list[str], to: str, high: str, low: str, merged: str = "RZ"
) -> None:
    width = 8 if "E4M3" in flags else 16
    pair = narrowed(real(block, high), flags) << width | narrowed(real(block, low), flags)
    block.set(to, block.get(merged) << 16 | pair)


@opcode("HFMA2")
def move_halves(
    block: Block, _flags: list[str], to: str, a: str, b: str, high: str, low: str
) -> None:
    """The compiler uses it to load a constant."""
    if (a, b) != ("-RZ", "RZ"):
        raise NotImplementedError("only a product of zeros is known")
    block.set(to, full(np.array([float(low), float(high)], np.float16).view(np.uint32)[0]))


@opcode("VIMNMX3")
def least_or_most_of_three(block: Block, flags: list[str], to: str, *operands: str) -> None:
    *sources, wants_least = operands
    numbers = np.array([as_number(block.get(source), flags) for source in sources])
    block.set(to, np.where(block.test(wants_least), numbers.min(axis=0), numbers.max(axis=0)))


@opcode("MATCH")
def find_equal_lanes(block: Block, _flags: list[str], to: str, source: str) -> None:
    values = by_warp(block.get(source))
    equal = (values[:, :, None] == values[:, None, :]) & by_warp(block.active)[:, None, :]
    block.set(to, (equal << LANE[:WARP]).sum(axis=2).ravel())
