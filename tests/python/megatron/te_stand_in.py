"""A stand-in for Transformer Engine, which needs a GPU.

Megatron's own Transformer Engine spec and TEGroupedMLP assemble the model, so they decide the
modules' names and what is fused. Only the leaves are stand-ins, with the parameter names and shapes
of Transformer Engine 2.21.
"""

import contextlib
import functools
import sys
import types
from unittest import mock

import torch
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.moe.experts import GroupedMLPSubmodules, TEGroupedMLP
from torch import nn


class LayerNormLinear(ColumnParallelLinear):
    def __init__(self, input_size, output_size, **options):
        super().__init__(input_size, output_size, **options)
        self.layer_norm_weight = nn.Parameter(torch.ones(input_size))

    def forward(self, x):
        weight, epsilon = self.layer_norm_weight, self.config.layernorm_epsilon
        return super().forward(nn.functional.rms_norm(x, weight.shape, weight, epsilon))


class DuplicatedLinear(nn.Linear):
    def __init__(self, input_size, output_size, *, bias, parallel_mode, **_):
        assert parallel_mode == "duplicated"
        super().__init__(input_size, output_size, bias)

    def forward(self, x):
        return super().forward(x), None


class GroupedTensor(torch.Tensor):
    """Has the shape of all its experts, and no memory of its own."""

    def __new__(cls, shape, rowwise_data):
        tensor = cls._make_wrapper_subclass(cls, shape, dtype=rowwise_data.dtype)
        tensor.rowwise_data = rowwise_data
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function is not torch.ops.aten.detach.default:
            raise NotImplementedError(function)
        return cls(args[0].shape, args[0].rowwise_data)


class GroupedLinear(nn.Module):
    def __init__(self, count, columns, rows, *, cut, single, pg_collection, **_):
        super().__init__()
        shape = [rows, columns]
        shape[cut] //= pg_collection.expt_tp.size()
        stack = torch.empty(count, *shape)
        if single:
            self.weight = nn.Parameter(GroupedTensor(stack.shape, stack.view(-1)))
        for index in range(count):
            matrix = None if single else nn.Parameter(stack[index])
            self.register_parameter(f"weight{index}", matrix)
        self.matrices = stack.unbind()

    def forward(self, x, counts):
        return torch.cat(list(map(nn.functional.linear, x.split(counts), self.matrices))), None


class Provider(LocalSpecProvider):
    def __init__(self, single, **_):
        super().__init__()
        self.single = single

    def linear(self):
        return DuplicatedLinear

    def fuse_layernorm_and_linear(self):
        return True

    def column_parallel_layer_norm_linear(self):
        return LayerNormLinear

    def grouped_mlp_modules(self, moe_use_grouped_gemm):
        fc1, fc2 = (functools.partial(GroupedLinear, cut=cut, single=self.single) for cut in (0, 1))
        return functools.partial(TEGroupedMLP, submodules=GroupedMLPSubmodules(fc1, fc2))


@contextlib.contextmanager
def installed(single_grouped_weight):
    provider = functools.partial(Provider, single_grouped_weight)
    name = "megatron.core.extensions.transformer_engine_spec_provider"
    sys.modules[name] = types.SimpleNamespace(TESpecProvider=provider)
    with mock.patch.object(multi_latent_attention, "TELinear", DuplicatedLinear):
        yield
