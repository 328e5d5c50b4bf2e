"""A stand-in for Transformer Engine, which needs a GPU.

Megatron's own Transformer Engine spec and TEGroupedMLP assemble the model, so they decide the
modules' names and what is fused. Only the leaves are stand-ins, with the parameter names and shapes
of Transformer Engine 2.21, and the class names by which Megatron-Bridge tells how they are cut.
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


def normalise(x, weight, config):
    gain = weight + config.layernorm_zero_centered_gamma
    return nn.functional.rms_norm(x, weight.shape, gain, config.layernorm_epsilon)


class TENorm(nn.Module):
    def __init__(self, config, hidden_size, eps=None):
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))

    def forward(self, x):
        return normalise(x, self.weight, self.config)


class TELayerNormColumnParallelLinear(ColumnParallelLinear):
    def __init__(self, input_size, output_size, **options):
        super().__init__(input_size, output_size, **options)
        self.layer_norm_weight = nn.Parameter(torch.ones(input_size, dtype=self.weight.dtype))

    def forward(self, x):
        return super().forward(normalise(x, self.layer_norm_weight, self.config))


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
    def __init__(self, count, columns, rows, *, single, config, bias, pg_collection, **_):
        super().__init__()
        shape = [rows, columns]
        shape[self.cut] //= pg_collection.expt_tp.size()
        stack = torch.empty(count, *shape, dtype=config.params_dtype)
        if single:
            self.weight = nn.Parameter(GroupedTensor(stack.shape, stack.view(-1)))
        for index in range(count):
            matrix = None if single else nn.Parameter(stack[index])
            self.register_parameter(f"weight{index}", matrix)
            if bias:
                self.register_parameter(f"bias{index}", nn.Parameter(stack.new_zeros(shape[0])))
        self.matrices = stack.unbind()

    def forward(self, x, counts):
        assert not hasattr(self, "bias0"), "the stand-in only holds biases"
        return torch.cat(list(map(nn.functional.linear, x.split(counts), self.matrices))), None


class TEColumnParallelGroupedLinear(GroupedLinear):
    cut = 0


class TERowParallelGroupedLinear(GroupedLinear):
    cut = 1


class Provider(LocalSpecProvider):
    def __init__(self, single, **_):
        super().__init__()
        self.single = single

    def linear(self):
        return DuplicatedLinear

    def fuse_layernorm_and_linear(self):
        return True

    def column_parallel_layer_norm_linear(self):
        return TELayerNormColumnParallelLinear

    def layer_norm(self, *_, **__):
        return TENorm

    def grouped_mlp_modules(self, moe_use_grouped_gemm):
        layers = TEColumnParallelGroupedLinear, TERowParallelGroupedLinear
        fc1, fc2 = (functools.partial(it, single=self.single) for it in layers)
        return functools.partial(TEGroupedMLP, submodules=GroupedMLPSubmodules(fc1, fc2))


@contextlib.contextmanager
def installed(single_grouped_weight):
    provider = functools.partial(Provider, single_grouped_weight)
    name = "megatron.core.extensions.transformer_engine_spec_provider"
    sys.modules[name] = types.SimpleNamespace(TESpecProvider=provider)
    with mock.patch.object(multi_latent_attention, "TELinear", DuplicatedLinear):
        yield
