"""Safetensors files, whose elements are held as opaque bits, so that equal means identical."""

import json
from dataclasses import dataclass

import numpy as np
import safetensors

WIDTHS = {"F32": 4, "I32": 4, "BF16": 2, "F16": 2, "F8_E4M3": 1, "U8": 1}


def e4m3_value(code):
    sign, exponent, mantissa = (-1.0) ** (code >> 7), code >> 3 & 15, code & 7
    if (exponent, mantissa) == (15, 7):
        return np.nan
    return sign * (mantissa / 8 + (exponent > 0)) * 2.0 ** (max(exponent, 1) - 7)


E4M3 = np.array([e4m3_value(code) for code in range(256)], np.float32)


@dataclass
class Tensor:
    dtype: str
    array: np.ndarray


def to_floats(tensor):
    if tensor.dtype == "F8_E4M3":
        return E4M3[tensor.array]
    shift = {"F32": 0, "BF16": 16}[tensor.dtype]
    return (tensor.array.astype(np.uint32) << shift).view(np.float32)


def from_floats(dtype, values):
    """Rounds float32 values to nearest even."""
    assert values.dtype == np.float32
    bits = values.view(np.uint32)
    rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    return Tensor(dtype, {"F32": bits, "BF16": rounded}[dtype])


def read_file(path):
    tensors = {}
    for name, stored in safetensors.deserialize(path.read_bytes()):
        elements = np.frombuffer(stored["data"], f"<u{WIDTHS[stored['dtype']]}")
        tensors[name] = Tensor(stored["dtype"], elements.reshape(stored["shape"]))
    return tensors


def write_file(path, tensors):
    header, data = {}, bytearray()
    for name, tensor in tensors.items():
        offsets = [len(data), len(data) + tensor.array.nbytes]
        header[name] = {"dtype": tensor.dtype, "shape": tensor.array.shape, "data_offsets": offsets}
        data += tensor.array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def read_checkpoint(folder):
    return {
        name: tensor
        for path in folder.glob("model*.safetensors")
        for name, tensor in read_file(path).items()
    }
