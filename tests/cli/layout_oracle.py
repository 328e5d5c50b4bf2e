"""What each layout makes of a rank's tensors, from the published formulas and numpy alone."""

import numpy as np
from tensors import E4M3, Tensor, from_floats, to_floats

F32 = np.float32
EXPERTS = (".experts.w13_weight", ".experts.w2_weight")
PROJECTIONS = {
    "qkv_proj",
    "o_proj",
    "gate_up_proj",
    "down_proj",
    "fused_qkv_a_proj",
    "kv_a_proj_with_mqa",
    "q_proj",
    "q_b_proj",
    "kv_b_proj",
    "in_proj_qkvz",
    "out_proj",
}


def nearest(values, x):
    """The code of each magnitude, by search in the table of values, and the even one of two."""
    values = np.array(values, np.float64)
    middles = (values[:-1] + values[1:]) / 2
    down, up = (np.searchsorted(middles, np.abs(x), side) for side in ["left", "right"])
    return np.where(down % 2 == 0, down, up)


def to_e4m3(x):
    return Tensor("F8_E4M3", (nearest(E4M3[:0x7F], x) + 0x80 * np.signbit(x)).astype(np.uint8))


def to_e2m1_pairs(x):
    codes = nearest([0, 0.5, 1, 1.5, 2, 3, 4, 6], x) + 8 * (x < 0)
    return Tensor("U8", (codes[..., ::2] + 16 * codes[..., 1::2]).astype(np.uint8))


def rounded_to(dtype, x):
    return to_floats(from_floats(dtype, x))


def group_maxima(x, columns):
    return np.abs(x).reshape(*x.shape[:-1], -1, columns).max(-1)


def block_maxima(x):
    largest = np.abs(x)
    for axis in [-2, -1]:
        largest = np.maximum.reduceat(largest, np.arange(0, x.shape[axis], 128), axis)
    return largest


def over_blocks(scales, shape):
    return scales.repeat(128, -2).repeat(128, -1)[..., : shape[-2], : shape[-1]]


def fp8_block(x, _):
    s = np.maximum(block_maxima(x), F32(1e-10)) / F32(448)
    return {"": to_e4m3(x * over_blocks(1 / s, x.shape)), "_scale_inv": from_floats("F32", s)}


def ue8m0(x, _):
    least = np.maximum(block_maxima(x), F32(1e-4)) / F32(448)
    s = np.exp2(np.ceil(np.log2(least.astype(np.float64)))).astype(F32)
    return {"": to_e4m3(x / over_blocks(s, x.shape)), "_scale_inv": from_floats("F32", s)}


def scale_over(axes, x, dtype):
    epsilon = to_floats(from_floats(dtype, np.array([1e-12], F32)))
    return np.maximum(np.abs(x).max(axes, keepdims=True), epsilon) / F32(448)


def fp8_channel(x, dtype):
    s = scale_over(-1, x, dtype)
    return {"": to_e4m3(x / s), "_scale": from_floats("F32", s)}


def fp8_tensor(x, dtype):
    s = scale_over((-2, -1), x, dtype)
    rounded = to_floats(from_floats("BF16", x / s))
    return {"": to_e4m3(rounded), "_scale": from_floats("F32", s.ravel())}


def int4(x, dtype):
    *rows, _ = x.shape
    groups = x.reshape(*rows, -1, 32)
    s = np.maximum(np.abs(groups).max(-1) * F32(1 / 7), F32(1e-5))
    nibbles = (np.rint(groups / s[..., None]) + 8).astype(np.uint32).reshape(*rows, -1, 8)
    words = (nibbles * 16 ** np.arange(8, dtype=np.uint32)).sum(-1, dtype=np.uint32)
    shape = np.broadcast_to(np.array(x.shape[-2:], np.uint32), (*x.shape[:-2], 2))
    return {
        "_packed": Tensor("I32", words),
        "_scale": from_floats(dtype, s),
        "_shape": Tensor("I32", shape),
    }


def mxfp4(x, _):
    fraction, exponent = np.frexp(group_maxima(x, 32))
    exponent = exponent - 3 + (fraction >= 0.875)
    return {
        "_packed": to_e2m1_pairs(np.ldexp(x, -exponent.repeat(32, -1))),
        "_scale": Tensor("U8", (exponent + 127).astype(np.uint8)),
    }


def nvfp4(x, dtype):
    largest = np.abs(x).max((-2, -1), keepdims=True)
    g = rounded_to(dtype, rounded_to(dtype, 1 / largest) * F32(2688))
    s = to_e4m3(rounded_to(dtype, group_maxima(x, 16) / F32(6)) * g)
    return {
        "_packed": to_e2m1_pairs(x / (to_floats(s) / g).repeat(16, -1)),
        "_scale": s,
        "_global_scale": from_floats("F32", g.ravel()),
    }


QUANTISERS = {
    "ue8m0": ue8m0,  # first, since it comes with fp8-block
    "fp8-block": fp8_block,
    "fp8-channel": fp8_channel,
    "fp8-tensor": fp8_tensor,
    "int4": int4,
    "mxfp4": mxfp4,
    "nvfp4": nvfp4,
}


def flashinfer(name, array):
    def padded(stack, axis):
        widths = [(0, -size % 128 if dim == axis else 0) for dim, size in enumerate(stack.shape)]
        return np.pad(stack, widths)

    if name.endswith("w13_weight"):
        gate, up = (padded(half, 1) for half in np.split(array, 2, axis=1))
        array = np.stack([up, gate], axis=2).reshape(len(array), -1, array.shape[2])
    else:
        array = padded(array, 2)
    experts, rows, _ = array.shape
    r = np.arange(rows)
    shuffled = array[:, 32 * (r // 32) + 4 * (r % 8) + r % 32 // 8]
    return shuffled.reshape(experts, rows, -1, 64).swapaxes(1, 2)


def mla(config, stored):
    weight = stored[""]
    if weight.dtype == "F8_E4M3":
        if "_scale" in stored:
            scales = to_floats(stored["_scale"])
        else:
            scales = over_blocks(to_floats(stored["_scale_inv"]), weight.array.shape)
        weight = from_floats("BF16", to_floats(weight) * scales)
    keys = config["qk_nope_head_dim"]
    heads = weight.array.reshape(-1, keys + config["v_head_dim"], config["kv_lora_rank"])
    return {
        "W_UK_T": Tensor(weight.dtype, heads[:, :keys]),
        "W_UV": Tensor(weight.dtype, heads[:, keys:].swapaxes(1, 2)),
    }


def lay_out(config, held, layouts):
    """The runtime tensors of a rank that holds these in the checkpoint's form."""
    quantise = next((how for name, how in QUANTISERS.items() if name in layouts), None)
    runtime = {}
    for name, weight in held.items():
        if name.endswith(("_scale", "_scale_inv")):
            continue
        *parents, module, kind = name.split(".")
        of_experts = name.endswith(EXPERTS)
        is_matrix = of_experts or (module in PROJECTIONS and kind == "weight")
        forms = {
            end: held[name + end] for end in ["", "_scale", "_scale_inv"] if name + end in held
        }
        if "mla" in layouts and module == "kv_b_proj":
            runtime |= {".".join([*parents, key]): x for key, x in mla(config, forms).items()}
        elif quantise and is_matrix and weight.dtype != "F8_E4M3":
            forms = quantise(to_floats(weight), weight.dtype)
        for end, tensor in forms.items():
            array = tensor.array
            if of_experts and "flashinfer" in layouts:
                array = flashinfer(name, array)
            if of_experts and "transposed" in layouts and array.ndim == 3:
                array = array.swapaxes(1, 2)
            runtime[name + end] = Tensor(tensor.dtype, array)
    return runtime
