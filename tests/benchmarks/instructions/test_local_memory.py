"""No kernel may spill registers or use local memory, on any architecture that the build covers.

Either gives a kernel a stack, whose size ptxas notes in the machine code. Reading the note costs no
second compilation, and needs no tool that a toolkit may lack.
"""

import os
import re
import struct
import subprocess
from pathlib import Path

import pytest

CUDA_MACHINE = 190  # in an ELF header
SIZED_ENTRY = 4  # the format of an entry of .nv.info that has more than four bytes
FRAME_SIZE = 0x11  # its attribute

PROBE = """
extern "C" __global__ void in_registers(int* data) { data[0] += 1; }

extern "C" __global__ void indexes_an_array(volatile int* data) {
  int values[512];
  for (int i = 0; i < 512; ++i) values[i] = data[i];
  data[0] = values[data[512]];
}

extern "C" __global__ void __launch_bounds__(1024) spills(volatile int* data) {
  int values[80];
#pragma unroll
  for (int i = 0; i < 80; ++i) values[i] = data[i];
#pragma unroll
  for (int i = 0; i < 80; ++i) data[i] = values[i];
}
"""


def name_at(strings: bytes, offset: int) -> str:
    return strings[offset : strings.index(0, offset)].decode()


def sections_of(elf: bytes) -> dict[str, bytes]:
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    size, count, of_names = struct.unpack_from("<3H", elf, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", elf, table + index * size) for index in range(count)]
    contents = [(name, elf[start : start + length]) for name, start, length in headers]
    return {name_at(contents[of_names][1], name): content for name, content in contents}


def frames_of(elf: bytes) -> dict[str, int]:
    """The bytes of stack of each function."""
    sections = sections_of(elf)
    info, frames, at = sections[".nv.info"], {}, 0
    while at < len(info):
        kind, attribute, size = struct.unpack_from("<BBH", info, at)
        if attribute == FRAME_SIZE:
            symbol, frame = struct.unpack_from("<II", info, at + 4)
            (name,) = struct.unpack_from("<I", sections[".symtab"], symbol * 24)
            frames[name_at(sections[".strtab"], name)] = frame
        at += 4 + (size if kind == SIZED_ENTRY else 0)
    return frames


def frames_in(path: str | Path) -> list[dict[str, int]]:
    """`frames_of` the code for each architecture in an object file."""
    data = Path(path).read_bytes()
    starts = [found.start() for found in re.finditer(b"\x7fELF", data)]
    return [frames_of(data[start:]) for start in starts if data[start + 18] == CUDA_MACHINE]


def test_no_kernel_has_a_stack() -> None:
    architectures = frames_in(os.environ["KERNELS"])
    assert len(architectures) == int(os.environ["ARCHITECTURES"])
    for frames in architectures:
        assert any("CopyKernel" in name for name in frames)
        if stacks := {name: size for name, size in frames.items() if size > 0}:
            pytest.fail(
                f"these kernels use bytes of local memory (see docs/contributing.md): {stacks}"
            )


def test_a_spill_and_a_local_array_are_both_noticed(tmp_path: Path) -> None:
    (tmp_path / "probe.cu").write_text(PROBE)
    compiler = [os.environ["NVCC"], "-ccbin", os.environ["HOST_COMPILER"]]
    subprocess.run([*compiler, "-arch=sm_90", "-c", "probe.cu"], cwd=tmp_path, check=True)
    (frames,) = frames_in(tmp_path / "probe.o")
    assert {name: size > 0 for name, size in frames.items()} == {
        "in_registers": False,
        "indexes_an_array": True,
        "spills": True,
    }
