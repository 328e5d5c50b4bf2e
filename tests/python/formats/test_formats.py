"""Each format's bytes against its own library: compressed-tensors, ModelOpt and torchao."""

import pytest
import torch
from compressed_tensors.compressors import (
    FloatQuantizationCompressor,
    IntQuantizationCompressor,
    MXFP4PackedCompressor,
    MXFP8QuantizationCompressor,
    NVFP4PackedCompressor,
    PackedQuantizationCompressor,
)
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.quantization.qtensor import MXFP8QTensor, NVFP4QTensor
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

import weightcast as wc
from weightcast import Quantisation

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
CHANNEL, MATRIX = (1, None), (None, None)

# The compressor, the type and the bits of the codes, and any dtype that the scales must have.
COMPRESSORS = {
    "fp8": (FloatQuantizationCompressor, "float", 8, None),
    "int8": (IntQuantizationCompressor, "int", 8, None),
    "int4": (PackedQuantizationCompressor, "int", 4, None),
    "mxfp8": (MXFP8QuantizationCompressor, "float", 8, torch.uint8),
    "mxfp4": (MXFP4PackedCompressor, "float", 4, torch.uint8),
    "nvfp4": (NVFP4PackedCompressor, "float", 4, torch.float8_e4m3fn),
}


def strategy_of(quantisation):
    rows, columns = block = quantisation.block
    if columns is None:
        return {"strategy": "channel" if rows else "tensor"}
    if rows > 1:
        return {"strategy": "block", "block_structure": list(block)}
    strategy = "tensor_group" if quantisation.format == "nvfp4" else "group"
    return {"strategy": strategy, "group_size": columns}


def extremes(weight, block):
    """The least and the greatest element of each block, as a min-max observer finds them."""
    rows, columns = (side or whole for side, whole in zip(block, weight.shape, strict=True))
    padded = torch.nn.functional.pad(
        weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows)
    )
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    found = blocks.amin((1, 3)), blocks.amax((1, 3))
    return [it.flatten() if block == MATRIX else it for it in found]


def by_compressed_tensors(quantisation, weight, largest):
    compressor, kind, bits, fixed = COMPRESSORS[quantisation.format]
    scale_dtype = quantisation.scale_dtype or fixed
    if quantisation.scale_dtype not in (None, weight.dtype):
        weight = weight.float()
    arguments = QuantizationArgs(
        type=kind, num_bits=bits, scale_dtype=scale_dtype, **strategy_of(quantisation)
    )
    state = {"weight": weight}
    if quantisation.format == "nvfp4":
        state["weight_global_scale"] = generate_gparam(-largest, largest)
    state["weight_scale"], _ = calculate_qparams(
        *extremes(weight, quantisation.block), arguments, state.get("weight_global_scale")
    )
    state = compressor.compress(state, QuantizationScheme(targets=["Linear"], weights=arguments))
    state.pop("weight_shape", None)
    state["weight_scale"] = state["weight_scale"].to(scale_dtype or weight.dtype)
    return state


def by_modelopt(quantisation, weight, largest):
    if quantisation.format == "mxfp8":
        codes, scales = MXFP8QTensor.quantize(weight)
        return {"weight": codes._quantized_data, "weight_scale": scales}
    scale = NVFP4QTensor.get_weights_scaling_factor_2(largest)
    codes, scales, _ = NVFP4QTensor.quantize(weight, 16, weights_scaling_factor_2=scale)
    return {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": scale[None]}


def by_torchao(quantisation, weight, largest):
    if weight.dtype == torch.float16:  # which torchao does not take
        weight = weight.float()
    if quantisation.format == "nvfp4":
        scale = per_tensor_amax_to_scale(largest)
        scales, codes = nvfp4_quantize(weight, 16, scale)
        return {"weight": codes, "weight_scale": scales, "weight_scale_2": scale[None]}
    element = torch.float8_e4m3fn if quantisation.format == "mxfp8" else torch.float4_e2m1fn_x2
    scales, codes = to_mx(weight, element, 32)
    return {"weight": codes, "weight_scale": scales.view(torch.uint8)}


LIBRARIES = {
    "compressed_tensors": by_compressed_tensors,
    "modelopt": by_modelopt,
    "torchao": by_torchao,
}

QUANTISATIONS = [
    *(Quantisation("fp8", it) for it in [(128, 128), (32, 32), (24, 40), (1, 32), CHANNEL, MATRIX]),
    *(Quantisation("int8", it) for it in [CHANNEL, MATRIX, (1, 64)]),
    *(Quantisation("int4", it) for it in [(1, 16), (1, 32), (1, 64), (1, 128), CHANNEL]),
    *(
        Quantisation(name, block, scale_dtype=dtype)
        for name, block in [("fp8", (128, 128)), ("int8", CHANNEL), ("int4", (1, 32))]
        for dtype in DTYPES
    ),
    *(Quantisation("mxfp8", (1, 32), it) for it in LIBRARIES),
    *(Quantisation("mxfp4", (1, 32), it) for it in ["compressed_tensors", "torchao"]),
    *(Quantisation("nvfp4", (1, 16), it) for it in LIBRARIES),
]


def label(value):
    if isinstance(value, Quantisation):
        return f"{value.format}-{value.block}-{value.convention}-{value.scale_dtype}"
    return str(value)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def every_16_bit_value(dtype):
    """In order, with subnormals and both zeros, but not those for which MX scales overflow."""
    narrow = torch.bfloat16 if dtype == torch.float32 else dtype
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(narrow)
    return torch.where(values.abs() < torch.finfo(narrow).max * 0.87, values, 0).view(-1, 128)


def ties(top):
    """Multiples of 1/16 up to `top`, with `top` in every 16 columns, so that many scales are 1."""
    values = torch.arange(-16 * top, 16 * top + 1).div(16)
    values = values.repeat(3)[: (len(values) // 120 + 1) * 120].view(-1, 15)
    return torch.nn.functional.pad(values, (0, 1), value=top).view(-1, 128)


def weights(quantisation, dtype):
    yield "usual", normal(130, 256) * 0.02
    yield "rows of many sizes", normal(48, 128) * torch.logspace(-9, 3, 48)[:, None]
    sparse = normal(257, 256)
    sparse[:128, :128], sparse[-1], sparse[200, :64] = 0, 0, -0.0
    yield "blocks of zeros", sparse
    yield "subnormals", torch.cat([normal(8, 128) * torch.finfo(dtype).tiny / 4, normal(1, 128)])
    yield "every value", every_16_bit_value(dtype)
    for top in (6, 7.5, 127.5, 448):
        yield f"ties up to {top}", ties(top)
    yield "ties under a global scale of 1", torch.cat([ties(6), torch.full((1, 128), 2688)])
    rows, columns = quantisation.block
    if columns is None or rows > 1:
        yield "ragged", normal(131, 200 if quantisation.format == "int4" else 203)
    if quantisation.format != "nvfp4" or quantisation.convention == "compressed_tensors":
        yield "zeros", torch.zeros(2, 128)  # for which the other libraries give NaN


def by_weightcast(quantisation, weight, largest=None):
    specs = quantisation.outputs(wc.TensorSpec("weight", weight.dtype, weight.shape))
    tensors = quantisation.quantise(weight, largest)
    return {spec.name: tensor for spec, tensor in zip(specs, tensors, strict=True)}


def by_library(quantisation, weight, largest=None):
    largest = weight.abs().max() if largest is None else largest
    return LIBRARIES[quantisation.convention](quantisation, weight.clone(), largest)


def assert_same_bytes(found, expected, case):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        ours, theirs = (it.flatten().view(torch.uint8) for it in (found[name], tensor))
        wrong = (ours != theirs).nonzero().flatten()
        assert not len(wrong), f"{case}: {name} differs in {len(wrong)} bytes, from {wrong[0]} on"


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("quantisation", QUANTISATIONS, ids=label)
def test_the_bytes_are_the_librarys(quantisation, dtype):
    for case, values in weights(quantisation, dtype):
        weight = values.to(dtype)
        expected = by_library(quantisation, weight)
        assert_same_bytes(by_weightcast(quantisation, weight), expected, case)
        # The host's vectorised kernels decline these strides.
        by_columns = weight.t().contiguous().t()
        assert_same_bytes(by_weightcast(quantisation, by_columns), expected, f"{case}, by columns")


@pytest.mark.parametrize("quantisation", QUANTISATIONS, ids=label)
def test_each_matrix_of_a_stack_is_quantised_alone(quantisation):
    stack = (normal(3, 50, 128) * torch.tensor([1, 0.01, 30]).view(3, 1, 1)).bfloat16()
    each = [by_library(quantisation, matrix) for matrix in stack]
    expected = {name: torch.stack([it[name] for it in each]) for name in each[0]}
    expected = {name: it.flatten() if it.dim() == 2 else it for name, it in expected.items()}
    assert_same_bytes(by_weightcast(quantisation, stack), expected, "a stack")


@pytest.mark.parametrize("convention", LIBRARIES)
def test_fused_matrices_share_a_global_scale(convention):
    quantisation = Quantisation("nvfp4", (1, 16), convention)
    gate, up = (normal(32, 64) * 0.1).bfloat16(), normal(33, 64).bfloat16()
    largest = up.abs().max()
    found = by_weightcast(quantisation, gate, largest)
    assert_same_bytes(found, by_library(quantisation, gate, largest), "gate")
