"""What the sm_90 instructions in the kernels do.

NVIDIA lists the opcodes but not their meaning. So count.py trusts a run only if it leaves the very
bytes that the host computed.
"""

import operator
import re

import numpy as np
from machine import LOW, STACK_BYTES, THREAD, THREADS, WARP, any_in_warp, following, full

OPCODES = {}
COMPARISONS = {
    name.upper(): getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
JOINS = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}
SIZES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}
LANE = THREAD % WARP


def opcode(*names):
    """Registers a function of the block, the opcode's flags and its operands."""

    def register(function):
        OPCODES.update(dict.fromkeys(names, function))
        return function

    return register


def chosen(table, flags, default=None):
    return next((table[flag] for flag in flags if flag in table), default)


def as_number(bits, flags):
    bits = bits.astype(np.uint32)
    return (bits if "U32" in flags else bits.view(np.int32)).astype(np.int64)


def is_predicate(operand):
    return re.fullmatch(r"!?U?P[T\d]", operand) is not None


def split_carries(operands):
    """The predicates that an instruction writes, its sources, and the predicates that it reads."""
    sources = [i for i, operand in enumerate(operands) if not is_predicate(operand)]
    return operands[: sources[0]], [operands[i] for i in sources], operands[sources[-1] + 1 :]


def add(block, to, terms, carries_out, carries_in):
    total = sum(terms) + sum(block.test(carry).astype(np.uint64) for carry in carries_in)
    for index, carry in enumerate(carries_out):
        block.set(carry, total >> 32 > index)
    block.set(to, total)


def look_up(table, a, b, c):
    terms = (
        (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        for row in range(8)
        if int(table, 16) >> row & 1
    )
    return sum(terms, full(0)) & LOW


# Control


@opcode("NOP", "YIELD", "BAR", "BSYNC", "WARPSYNC", "DEPBAR")
def wait(_block, _flags, *_operands):
    """`Block.ready` has done the waiting."""


@opcode("BSSY")
def open_barrier(block, _flags, barrier, _target):
    others = block.members.get(barrier, False) & ~any_in_warp(block.active)
    block.members[barrier] = others | block.active


@opcode("BREAK")
def leave_barrier(block, _flags, *operands):
    leaving = block.active & block.test(operands[0] if len(operands) > 1 else "PT")
    block.members[operands[-1]] &= ~leaving


@opcode("BRA", "CALL")
def branch(block, flags, *operands):
    if "DIV" not in flags:  # that one is for a warp that has not converged
        taken = block.active & block.test(operands[0] if len(operands) > 1 else "PT")
        block.next[taken] = int(operands[-1], 16) // 16


@opcode("RET")
def return_from_call(block, _flags, register, _base):
    block.next[block.active] = block.get(register)[block.active] // 16


@opcode("EXIT")
def end(block, _flags):
    block.live = block.live & ~block.active


# Integers


@opcode("MOV", "S2R", "S2UR", "R2UR")
def move(block, _flags, to, source):
    block.set(to, block.get(source))


@opcode("CS2R")
def move_pair(block, _flags, to, source):
    block.set_pair(to, block.get_pair(source))


@opcode("SEL")
def select(block, _flags, to, a, b, predicate):
    block.set(to, np.where(block.test(predicate), block.get(a), block.get(b)))


@opcode("IADD3", "VIADD")
def add_three(block, _flags, to, *operands):
    carries_out, sources, carries_in = split_carries(operands)
    add(block, to, map(block.get, sources), carries_out, carries_in)


@opcode("IMAD")
def multiply_add(block, flags, to, *operands):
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
def shift_add(block, flags, to, *operands):
    carries_out, (a, b, *high, shift), carries_in = split_carries(operands)
    wide = block.get(a) & LOW | (block.get(high[0]) << 32 if high else 0)
    if "SX32" in flags:
        wide = as_number(wide, []).astype(np.uint64)
    shifted = wide << block.get(shift) >> (32 if "HI" in flags else 0)
    add(block, to, [shifted & LOW, block.get(b)], carries_out, carries_in)


@opcode("SHF")
def funnel_shift(block, flags, to, low, shift, high):
    width = 64 if {"U64", "S64"} & set(flags) else 32
    shift = block.get(shift) % width if "W" in flags else np.minimum(block.get(shift), width)
    wide = block.get(low) | block.get(high) << 32
    if {"S32", "S64"} & set(flags):
        wide, shift = wide.view(np.int64), shift.view(np.int64)
    wide = wide << shift if "L" in flags else wide >> shift
    block.set(to, wide >> 32 if "HI" in flags else wide)


@opcode("LOP3")
def logic(block, _flags, *operands):
    *nonzero, to, a, b, c, table, _ = operands
    result = look_up(table, block.get(a), block.get(b), block.get(c))
    for predicate in nonzero:
        block.set(predicate, result != 0)
    block.set(to, result)


@opcode("PLOP3")
def predicate_logic(block, _flags, to, _second, a, b, c, table, _second_table):
    block.set(to, look_up(table, *(block.test(it).astype(np.uint64) for it in (a, b, c))) & 1)


@opcode("PRMT")
def permute(block, _flags, to, low, selectors, high):
    source = block.get(low) | block.get(high) << 32
    result = full(0)
    for index in range(4):
        selector = block.get(selectors) >> 4 * index
        byte = source >> 8 * (selector & 7) & 0xFF
        result |= np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * index
    block.set(to, result)


@opcode("ISETP")
def compare(block, flags, to, _second, a, b, joined, low_halves=None):
    a, b = as_number(block.get(a), flags), as_number(block.get(b), flags)
    result = chosen(COMPARISONS, flags)(a, b)
    if low_halves:
        result = np.where(a == b, block.test(low_halves), result)
    block.set(to, chosen(JOINS, flags)(result, block.test(joined)))


@opcode("VIMNMX", "VIADDMNMX")
def least_or_most(block, flags, to, *operands):
    *terms, other, wants_least = operands
    a, b = as_number(sum(map(block.get, terms)), flags), as_number(block.get(other), flags)
    block.set(to, np.where(block.test(wants_least), np.minimum(a, b), np.maximum(a, b)))


# Warps


@opcode("SHFL")
def shuffle(block, flags, in_range, to, source, offset, bounds):
    offset, segment = block.get(offset) % WARP, block.get(bounds) >> 8 & 31
    bound = LANE & segment | block.get(bounds) & 31 & ~segment
    lanes = {"IDX": LANE & segment | offset & ~segment, "BFLY": LANE ^ offset}
    lane = chosen(lanes | {"DOWN": LANE + offset, "UP": LANE - offset}, flags)
    is_valid = lane.view(np.int64) >= bound.view(np.int64) if "UP" in flags else lane <= bound
    value = block.get(source)[THREAD - LANE + np.where(is_valid, lane, LANE)]
    block.set(in_range, is_valid)
    block.set(to, value)


# Memory


def place(block, space, operand):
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


def registers_as_bytes(block, first, size):
    lanes = [block.get(following(first, i))[block.active] for i in range(max(size // 4, 1))]
    return np.stack(lanes, axis=1).astype(np.uint32).view(np.uint8)[:, :size]


def loader(space):
    def load(block, flags, to, operand):
        size = chosen(SIZES, flags, 4)
        memory, addresses = place(block, space, operand)
        loaded = memory.data[memory.indices(addresses, size, "read")]
        kind = "i" if {"S8", "S16"} & set(flags) else "u"
        for index, lane in enumerate(loaded.view(f"{kind}{min(size, 4)}").T):
            values = np.zeros(THREADS, np.int64)
            values[block.active] = lane
            block.set(following(to, index), values)

    return load


def storer(space):
    def store(block, flags, operand, source):
        size = chosen(SIZES, flags, 4)
        memory, addresses = place(block, space, operand)
        indices = memory.indices(addresses, size, "written")
        memory.data[indices] = registers_as_bytes(block, source, size)

    return store


for suffix, name in {"": "memory", "G": "memory", "S": "shared", "L": "stacks"}.items():
    OPCODES[f"LD{suffix}"], OPCODES[f"ST{suffix}"] = loader(name), storer(name)
OPCODES["LDC"] = loader("constants")


@opcode("REDG")
def reduce_in_memory(block, flags, operand, source):
    size = chosen(SIZES, flags, 4)
    combine = chosen({"ADD": np.add, "OR": np.bitwise_or, "MAX": np.maximum}, flags)
    memory, addresses = place(block, "memory", operand)
    terms = registers_as_bytes(block, source, size).view(f"u{size}")
    for at, term in zip(memory.indices(addresses, size, "written"), terms, strict=True):
        memory.data[at] = combine(memory.data[at].view(term.dtype), term).view(np.uint8)
