"""`Quantisation` and its layout. The tests in ../formats compare its bytes with the libraries."""

import pytest
import sample
import torch

import weightcast as wc
from weightcast import Quantisation

NVFP4 = Quantisation("nvfp4", (1, 16))
EACH_FORMAT = [
    Quantisation("fp8", (24, 40)),
    Quantisation("fp8", (None, None)),
    Quantisation("fp8", (32, 32), "slime", torch.bfloat16),
    Quantisation("fp8_ue8m0", (1, 32), "slime"),
    Quantisation("int8", (1, None)),
    Quantisation("int4", (1, 64)),
    Quantisation("mxfp8", (1, 32), "modelopt"),
    Quantisation("mxfp4", (1, 32), "torchao"),
    NVFP4,
]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()


def same_bytes(ones, others):
    return all(
        torch.equal(one.flatten().view(torch.uint8), other.flatten().view(torch.uint8))
        for one, other in zip(ones, others, strict=True)
    )


@pytest.mark.parametrize("quantisation", EACH_FORMAT, ids=str)
def test_an_update_gives_the_outputs_and_sends_them_if_blocks_are_whole(quantisation):
    weight = normal(2, 50, 128)
    spec = wc.TensorSpec("w", weight.dtype, weight.shape)
    local = wc.LocalTensor(spec, [wc.Part(spec, wc.Box.whole(spec.shape), (0, 0, 0))])
    parameter = wc.Parameter.allocate([local], wc.quantised_layout(quantisation))
    rollout = wc.Rollout(parameters=[parameter])
    with sample.served(sample.trainer({"w": weight}), rollout) as (source, _):
        report = source.update(1)
        source.check()
    expected = quantisation.quantise(weight)
    assert same_bytes(parameter.runtime[: len(expected)], expected)
    sent = [weight] if quantisation.needs_largest else expected
    assert report.bytes_received_max == sum(it.nbytes for it in sent)


def test_slimes_fp8_codes_come_from_the_scale_as_it_is_stored():
    weight = normal(32, 32)
    codes, scale = Quantisation("fp8", (32, 32), "slime", torch.bfloat16).quantise(weight)
    assert scale.item() == (weight.abs().max().float() / 448).bfloat16().item()
    expected = (weight.float() * scale.float().reciprocal()).clamp(-448, 448)
    assert same_bytes([codes], [expected.to(torch.float8_e4m3fn)])


def test_a_large_stack_gives_what_its_pieces_do():
    stack = normal(1, 130, 4096).repeat(2, 16, 1)  # Each matrix takes two slabs of scales.
    stack[1] *= 3
    codes, scales, global_scales = NVFP4.quantise(stack)
    for index, matrix in enumerate(stack):
        found = codes[index, -70:], scales[index, -70:], global_scales[index]
        assert same_bytes(found, NVFP4.quantise(matrix[-70:], matrix.abs().max()))


@pytest.mark.parametrize("convention", ["modelopt", "torchao"])
def test_a_matrix_of_zeros_has_finite_scales(convention):
    codes, *scales = Quantisation("nvfp4", (1, 16), convention).quantise(torch.zeros(2, 16))
    assert not codes.any()
    assert all(it.float().isfinite().all() and it.float().gt(0).all() for it in scales)


@pytest.mark.parametrize("quantisation", EACH_FORMAT, ids=str)
@pytest.mark.parametrize(("value", "word"), [(torch.nan, "NaN"), (-torch.inf, "infinite")])
def test_a_value_that_is_not_finite_is_refused_by_position(quantisation, value, word):
    weight = normal(2, 50, 128)
    weight[1, 7, 99] = value
    with pytest.raises(wc.UsageError, match=rf"weight\[1, 7, 99\] is {word}"):
        quantisation.quantise(weight)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (("fp4", (1, 16)), "mxfp4"),
        (("nvfp4", (1, 32)), "use 1 x 16"),
        (("int4", (1, 12)), "a multiple of 8 columns"),
        (("int4", (None, None)), "blocks of one row"),
        (("fp8", (0, 128)), "sides from 1"),
        (("fp8", (None, 128)), "sides from 1"),
        (("fp8", (128,)), "a pair"),
        (("mxfp4", (1, 32), "modelopt"), "use compressed_tensors or torchao"),
        (("mxfp8", (1, 32), "torchao", torch.float32), "use uint8"),
        (("int8", (1, None), "compressed_tensors", torch.int8), "use bfloat16"),
    ],
)
def test_fields_that_do_not_go_together_are_refused(fields, words):
    with pytest.raises(wc.UsageError, match=words):
        Quantisation(*fields)


@pytest.mark.parametrize(
    ("quantisation", "weight", "largest", "words"),
    [
        (NVFP4, torch.ones(2, 24), None, "multiple of 16"),
        (Quantisation("int4", (1, None)), torch.ones(2, 12), None, "multiple of 8"),
        (NVFP4, torch.ones(16), None, "a matrix or a stack"),
        (NVFP4, torch.ones(0, 16), None, "at least one element"),
        (NVFP4, torch.ones(2, 16, dtype=torch.int8), None, "is int8"),
        (NVFP4, torch.ones(2, 16, device="meta"), None, "meta"),
        (NVFP4, torch.ones(2, 16), torch.tensor(0.5), "at least the weight's own"),
        (NVFP4, torch.ones(2, 16), torch.tensor(torch.inf), "finite"),
        (NVFP4, torch.ones(3, 2, 16), torch.ones(2), "one for each matrix"),
        (Quantisation("int8", (1, None)), torch.ones(2, 16), torch.ones(1), "leave largest out"),
    ],
)
def test_bad_input_is_refused(quantisation, weight, largest, words):
    with pytest.raises(wc.UsageError, match=words):
        quantisation.quantise(weight, largest)
