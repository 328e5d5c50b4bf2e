"""A stand-in for one rank of SGLang's DeepSeek-V3, with BF16 experts in FlashInfer's layout.

It has SGLang's parameter names, loader, restore and post-process, and no forward pass. It uses
nothing of weightcast's.
"""

import re
from itertools import chain

import torch
from torch import nn

CONFIG = {
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 256,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 0,
    "n_routed_experts": 2,
    "n_shared_experts": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 12,
    "kv_lora_rank": 6,
    "qk_nope_head_dim": 4,
    "qk_rope_head_dim": 4,
    "v_head_dim": 4,
    "tie_word_embeddings": False,
}

# Each checkpoint tensor's shape, and the dimension that tensor parallelism cuts.
_LAYER = {
    "input_layernorm.weight": ((64,), None),
    "post_attention_layernorm.weight": ((64,), None),
    "self_attn.q_a_proj.weight": ((12, 64), None),
    "self_attn.q_a_layernorm.weight": ((12,), None),
    "self_attn.q_b_proj.weight": ((32, 12), 0),
    "self_attn.kv_a_proj_with_mqa.weight": ((10, 64), None),
    "self_attn.kv_a_layernorm.weight": ((6,), None),
    "self_attn.kv_b_proj.weight": ((32, 6), 0),
    "self_attn.o_proj.weight": ((64, 16), 1),
    "mlp.gate.weight": ((2, 64), None),
    "mlp.gate.e_score_correction_bias": ((2,), None),
} | {
    f"mlp.{mlp}.{name}_proj.weight": table
    for mlp in ("experts.0", "experts.1", "shared_experts")
    for name, table in {
        "gate": ((256, 64), 0),
        "up": ((256, 64), 0),
        "down": ((64, 256), 1),
    }.items()
}
_TENSORS = {
    "model.embed_tokens.weight": ((100, 64), 0),
    **{f"model.layers.{n}.{name}": table for n in range(2) for name, table in _LAYER.items()},
    "model.norm.weight": ((64,), None),
    "lm_head.weight": ((100, 64), 0),
}


def checkpoint(seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.randn(shape, generator=generator).to(
            torch.float32 if name.endswith("bias") else torch.bfloat16
        )
        for name, (shape, _) in _TENSORS.items()
    }


class BlockLayout:
    """The experts' `quant_method`. As in SGLang, it tells the two forms apart by their shape."""

    def __init__(self, is_used):
        self.use_flashinfer_trtllm_moe = is_used
        self.failure = None

    def process_weights_after_loading(self, layer):
        if self.failure:
            raise self.failure
        for weight, is_gated in ((layer.w13_weight, True), (layer.w2_weight, False)):
            if self.use_flashinfer_trtllm_moe and weight.dim() == 3:
                experts, rows, _ = weight.shape
                shuffled = weight.data[:, self._rows(rows, is_gated)]
                blocks = torch.stack(shuffled.split(64, dim=2), dim=1)
                weight.data = weight.data.view(experts, -1, rows, 64).copy_(blocks)

    def restore_weights_before_loading(self, layer):
        for weight, is_gated in ((layer.w13_weight, True), (layer.w2_weight, False)):
            if weight.dim() == 4:
                shuffled = torch.cat(weight.data.unbind(1), dim=2)
                weight.data = weight.data.view(shuffled.shape)
                weight.data[:, self._rows(shuffled.shape[1], is_gated)] = shuffled

    @staticmethod
    def _rows(count, is_gated):
        rows = torch.arange(count)
        if is_gated:
            rows = rows.view(2, -1).t().flatten()
        return rows.view(-1, 8, 4).transpose(1, 2).flatten()


class Model(nn.Module):
    def __init__(self, rank, size, *, blocked=True, keeps_halves=True, seed=0):
        super().__init__()
        self._rank, self._size, self._blocked = rank, size, blocked
        self._keeps_halves, self._halves = keeps_halves, {}
        self.largest_load = 0
        self._build()
        if seed is not None:
            self.load_weights(checkpoint(seed).items())
            Loader.postprocess_weights(self, "cpu")
        self.largest_load = 0

    def load_weights(self, weights):
        sizes = {}
        if not self._keeps_halves:  # as before SGLang 1.0
            self._halves.clear()
        for name, tensor in weights:
            sizes[name] = tensor.nbytes
            if name in _TENSORS:  # SGLang only warns of any other
                self._load(name, tensor)
        self.largest_load = max(self.largest_load, sum(sizes.values()))
        if any("kv_b_proj" in name for name in sizes):
            self.post_load_weights()

    def post_load_weights(self):
        for layer in self.model.layers.children():
            heads = layer.self_attn.kv_b_proj.weight.data.view(-1, 8, 6)
            layer.self_attn.w_kc.copy_(heads[:, :4])

    def discard_pending_weight_halves(self):
        names, self._halves = list(self._halves), {}
        return names

    def runtime(self):
        """All that kernels would read."""
        return {
            name: it.detach().clone()
            for name, it in chain(self.named_parameters(), self.named_buffers())
        }

    def _load(self, name, tensor):
        if tensor.shape != _TENSORS[name][0]:
            raise AssertionError(f"Attempted to load weight {name} of {tensor.shape}")
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            tensor = nn.functional.pad(tensor, (0, 0, 0, 28))
        if (dim := _TENSORS[name][1]) is not None:
            tensor = tensor.chunk(self._size, dim)[self._rank]

        if found := re.fullmatch(r"(.*)\.(q_a_proj|kv_a_proj_with_mqa)\.weight", name):
            self._halves[name] = tensor.clone()
            pair = [f"{found[1]}.{half}.weight" for half in ("q_a_proj", "kv_a_proj_with_mqa")]
            if all(half in self._halves for half in pair):
                fused = self._data(f"{found[1]}.fused_qkv_a_proj_with_mqa.weight")
                fused.copy_(torch.cat([self._halves.pop(half) for half in pair]))
        elif found := re.fullmatch(r"(.*\.experts)\.(\d)\.(\w+)_proj\.weight", name):
            experts = self.get_submodule(found[1])
            experts.quant_method.restore_weights_before_loading(experts)
            if found[3] == "down":
                experts.w2_weight.data[int(found[2])] = tensor
            else:
                is_first = found[3] == ("up" if self._blocked else "gate")
                experts.w13_weight.data[int(found[2])].chunk(2)[not is_first].copy_(tensor)
        elif found := re.fullmatch(r"(.*)\.(gate|up)_proj\.weight", name):
            self._data(f"{found[1]}.gate_up_proj.weight").chunk(2)[found[2] == "up"].copy_(tensor)
        else:
            self._data(name).copy_(tensor)

    def _data(self, name):
        return self.get_parameter(name).data

    def _build(self):
        cut = 256 // self._size
        for name, (shape, dim) in _TENSORS.items():
            if not re.search(r"_a_proj|experts", name):
                shape = [128 if length == 100 else length for length in shape]
                if dim is not None:
                    shape[dim] //= self._size
                self._add(name, shape)
        for layer in ("model.layers.0", "model.layers.1"):
            self._add(f"{layer}.self_attn.fused_qkv_a_proj_with_mqa.weight", (22, 64))
            self._add(f"{layer}.mlp.shared_experts.gate_up_proj.weight", (2 * cut, 64))
            self._add(f"{layer}.mlp.shared_experts.down_proj.weight", (64, cut))
            self._add(f"{layer}.mlp.experts.w13_weight", (2, 2 * cut, 64))
            self._add(f"{layer}.mlp.experts.w2_weight", (2, 64, cut))
            experts = self.get_submodule(f"{layer}.mlp.experts")
            experts.quant_method = BlockLayout(self._blocked)
            experts.use_flashinfer_trtllm_moe = self._blocked
            derived = torch.zeros(4 // self._size, 4, 6, dtype=torch.bfloat16)
            self.get_submodule(f"{layer}.self_attn").register_buffer("w_kc", derived, False)

    def _add(self, name, shape):
        *path, leaf = name.split(".")
        module = self
        for step in path:
            if not hasattr(module, step):
                module.add_module(step, nn.Module())
            module = getattr(module, step)
        dtype = torch.float32 if name.endswith("bias") else torch.bfloat16
        module.register_parameter(leaf, nn.Parameter(torch.zeros(shape, dtype=dtype), False))


class Loader:
    """Stands in for SGLang's DefaultModelLoader."""

    @staticmethod
    def restore_weights_before_loading(model, device):
        for module in model.modules():
            if hasattr(module, "quant_method"):
                module.quant_method.restore_weights_before_loading(module)

    @staticmethod
    def postprocess_weights(model, device):
        for module in model.modules():
            if hasattr(module, "quant_method"):
                module.quant_method.process_weights_after_loading(module)
