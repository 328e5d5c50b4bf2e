"""Stand-ins in plain torch for the kernels that Qwen3.5 and Qwen3-Next need to generate.

They take whole prompts, so the server needs `FEW_STATES`, which turns its prefix cache off.
"""

import itertools

import torch
from torch.nn import functional

FEW_STATES = "--disable-radix-cache --max-mamba-cache-size 8 --max-running-requests 4"


def with_delta_net():
    """Prepares a server's process."""
    from sglang.kernels.ops.attention.fla import fused_norm_gate
    from sglang.srt.layers.attention.linear import gdn_backend
    from sglang.srt.layers.attention.linear.kernels import gdn_triton
    from sglang.srt.models import qwen2_moe, qwen3_5, qwen3_next

    gdn_backend.causal_conv1d_fn = _convolve_prompts
    gdn_backend.causal_conv1d_update = _convolve_tokens
    gdn_backend.fused_gdn_gating = _gates
    gdn_triton.chunk_gated_delta_rule = _read_prompts
    gdn_triton.fused_sigmoid_gating_delta_rule_update = _read_tokens
    qwen3_5._GDN_FUSED_QKVZBA_RATIOS = ()  # which selects SGLang's own split, in torch
    qwen3_5._fused_sigmoid_mul_cpu = qwen3_next.fused_sigmoid_mul = _apply_gate
    qwen3_5.fused_qk_gemma_rmsnorm_with_gate = _normalise_heads
    qwen2_moe.fused_gate_sigmoid_mul_add = _add_shared_expert
    fused_norm_gate.rms_norm_gated = _normalise_and_gate


def _apply_gate(x, gate, **_):
    return x.mul_(gate.reshape(x.shape).sigmoid())


def _normalise_and_gate(x, gate, weight, *_, eps, **__):
    normalised = functional.rms_norm(x.float(), weight.shape, weight.float(), eps)
    return (normalised * functional.silu(gate.float())).to(x.dtype)


def _add_shared_expert(x, gate, shared, routed):
    routed += (x.float() @ gate.float().view(-1, 1)).sigmoid() * shared


def _normalise_heads(queries_and_gates, keys, query_weight, key_weight, epsilon, size, heads):
    def normalise(x, weight):
        return functional.rms_norm(x.float(), [size], 1 + weight.float(), epsilon).to(x.dtype)

    queries, gates = queries_and_gates.reshape(-1, heads, 2, size).unbind(2)
    keys = keys.reshape(-1, size)
    return normalise(queries, query_weight), normalise(keys, key_weight), gates.contiguous()


def _convolve(x, state, weight):
    """`x` is [channels, tokens], and `state` holds the tokens before them."""
    x = torch.cat([state.to(x.dtype), x], dim=1)
    state.copy_(x[:, -state.shape[1] :])
    mixed = functional.conv1d(x.float(), weight.float().unsqueeze(1), groups=len(x))
    return functional.silu(mixed).to(x.dtype)


def _convolve_prompts(x, weight, bias, *, conv_states, cache_indices, query_start_loc, **_):
    assert bias is None
    prompts = zip(x.split(query_start_loc.diff().tolist(), dim=1), cache_indices, strict=True)
    return torch.cat([_convolve(it, conv_states[at].zero_(), weight) for it, at in prompts], dim=1)


def _convolve_tokens(x, states, weight, bias, activation, conv_state_indices):
    tokens = zip(x.unsqueeze(2), conv_state_indices, strict=True)
    return torch.stack([_convolve(it, states[at], weight)[:, 0] for it, at in tokens])


def _gates(log_rates, a, b, bias):
    log_decays = -log_rates.float().exp() * functional.softplus(a.float() + bias)
    return log_decays[None], b.float().sigmoid()[None]


def _delta_rule(q, k, v, log_decays, strengths, states, indices, starts):
    """A head's state is a matrix [value, key], which each token decays and then corrects."""
    repeats = v.shape[2] // k.shape[2]
    q, k = (it[0].float().repeat_interleave(repeats, dim=1) for it in (q, k))
    q, k = (it * (it.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for it in (q, k))
    outputs = []
    for at, (start, end) in zip(indices, itertools.pairwise(starts.tolist()), strict=True):
        state = states[at].float()
        for token in range(start, end):
            state = state * log_decays[0, token, :, None, None].exp()
            error = v[0, token] - torch.einsum("hvk,hk->hv", state, k[token])
            state += torch.einsum("h,hv,hk->hvk", strengths[0, token], error, k[token])
            outputs.append(torch.einsum("hvk,hk->hv", state, q[token]) / q.shape[-1] ** 0.5)
        states[at] = state
    return torch.stack(outputs).to(v.dtype)[None]


def _read_prompts(*, q, k, v, g, beta, initial_state, initial_state_indices, cu_seqlens, **_):
    initial_state[initial_state_indices] = 0
    states = initial_state, initial_state_indices, cu_seqlens
    return _delta_rule(q, k, v, g, beta, *states), None, None


def _read_tokens(*, q, k, v, a, b, dt_bias, cu_seqlens, **rest):
    states = rest["initial_state_source"], rest["initial_state_indices"], cu_seqlens
    return _delta_rule(q, k, v, *_gates(rest["A_log"], a, b, dt_bias), *states)
