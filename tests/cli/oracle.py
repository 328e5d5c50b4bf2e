"""What each rollout rank must hold, sliced from a checkpoint as vLLM would load it.

It shares no code or table with the library.
"""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
from layout_oracle import lay_out
from tensors import Tensor, read_checkpoint, read_file

HEAD = "lm_head.weight"
CUT_BY_ROWS = (".q_proj.weight", ".q_b_proj.weight", ".kv_b_proj.weight", ".A_log", ".dt_bias")
EXPERT_MATRICES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def cut(tensor, pieces, index, axis=0):
    return Tensor(tensor.dtype, np.split(tensor.array, pieces, axis)[index])


def combine(how, tensors):
    (dtype,) = {tensor.dtype for tensor in tensors}
    return Tensor(dtype, how([tensor.array for tensor in tensors]))


def layers_of_stage(layers, stages, stage):
    counts = [layers // stages] * stages
    for extra in range(layers % stages):
        counts[-2 - extra] += 1
    return range(sum(counts[:stage]), sum(counts[: stage + 1]))


@dataclass
class Rank:
    config: dict
    tp: int
    t: int
    ep: int
    dp: int
    d: int
    cuts_columns: bool = True
    block: int = 1  # the rows of a weight for which one row of the tensor stands

    def pieces(self, tensor, sizes):
        """This rank's rows of each of the tensors that are stored one after another."""
        ends = np.cumsum(sizes)[:-1] // self.block
        pieces = [Tensor(tensor.dtype, it) for it in np.split(tensor.array, ends)]
        return combine(np.concatenate, [self.rows(piece) for piece in pieces])

    def delta_net_qkv(self, tensor):
        keys, values = (
            self.config[f"linear_num_{kind}_heads"] * self.config[f"linear_{kind}_head_dim"]
            for kind in ["key", "value"]
        )
        return self.pieces(tensor, [keys, keys, values])

    def tower(self, name, tensor):
        if ".attn.qkv." in name:
            return self.pieces(tensor, [len(tensor.array) // 3] * 3)
        if ".linear_fc1." in name:
            return self.rows(tensor)
        if name.endswith((".attn.proj.weight", ".linear_fc2.weight")):
            return self.columns(tensor)
        return tensor

    def rows(self, tensor):
        return cut(tensor, self.tp, self.t)

    def columns(self, tensor):
        return cut(tensor, self.tp, self.t, axis=1) if self.cuts_columns else tensor

    def vocabulary(self, tensor):
        padding = -len(tensor.array) % 64
        return self.rows(Tensor(tensor.dtype, np.pad(tensor.array, [(0, padding), (0, 0)])))

    def key_or_value(self, tensor):
        heads = self.config["num_key_value_heads"]
        if self.tp <= heads:
            return self.rows(tensor)
        return cut(tensor, heads, self.t // (self.tp // heads))

    def experts(self, experts):
        numbers = np.arange(len(experts))
        flat = replace(self, tp=self.tp * self.dp, t=self.d * self.tp + self.t)
        if self.ep > 1:
            mine = [experts[e] for e in np.array_split(numbers, self.ep)[flat.t]]
        else:
            mine = [
                {
                    name: flat.columns(matrix) if name == "down_proj" else flat.rows(matrix)
                    for name, matrix in experts[e].items()
                }
                for e in numbers
            ]
        w13 = [combine(np.concatenate, [one["gate_proj"], one["up_proj"]]) for one in mine]
        w2 = [one["down_proj"] for one in mine]
        for name, matrices in [("w13_weight", w13), ("w2_weight", w2)]:
            yield name, combine(np.stack, matrices)

    def layer(self, tensors):
        """Yields this rank's tensors of one layer, consuming all of the checkpoint's."""
        blocks = defaultdict(lambda: defaultdict(dict))
        for name in list(tensors):
            if match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)\.weight", name):
                block, number, matrix = match.groups()
                blocks[block][int(number)][EXPERT_MATRICES.get(matrix, matrix)] = tensors.pop(name)
            elif name.endswith(".experts.gate_up_proj"):  # as Qwen3.5 is published
                block = name.removesuffix(".gate_up_proj")
                stack, downs = tensors.pop(name), tensors[f"{block}.down_proj"]
                for number, (both, down) in enumerate(zip(stack.array, downs.array, strict=True)):
                    matrices = zip(
                        EXPERT_MATRICES.values(), [*np.split(both, 2), down], strict=True
                    )
                    blocks[block][number] = {n: Tensor(stack.dtype, it) for n, it in matrices}
                del tensors[f"{block}.down_proj"]
        if self.ep > 1 and self.dp > 1 and self.tp > 1:
            shared = {n: tensors.pop(n) for n in list(tensors) if ".shared_expert" in n}
            yield from replace(self, tp=1, t=0).layer(shared)
        for block, experts in blocks.items():
            yield from ((f"{block}.{name}", stacked) for name, stacked in self.experts(experts))

        fusions = {
            "qkv_proj": {
                "q_proj": self.rows,
                "k_proj": self.key_or_value,
                "v_proj": self.key_or_value,
            },
            "gate_up_proj": {"gate_proj": self.rows, "up_proj": self.rows},
            "in_proj_qkvz": {"in_proj_qkv": self.delta_net_qkv, "in_proj_z": self.rows},
            "in_proj_ba": {"in_proj_b": self.rows, "in_proj_a": self.rows},
            "fused_qkv_a_proj": dict.fromkeys(["q_a_proj", "kv_a_proj_with_mqa"], lambda x: x),
        }
        for name in list(tensors):
            *parents, module, kind = name.split(".")
            for fused, members in fusions.items():
                names = {".".join([*parents, member, kind]): how for member, how in members.items()}
                if module in members and names.keys() <= tensors.keys():
                    parts = [how(tensors.pop(member)) for member, how in names.items()]
                    yield ".".join([*parents, fused, kind]), combine(np.concatenate, parts)

        for name, tensor in tensors.items():
            if name.endswith((".o_proj.weight", ".out_proj.weight", ".down_proj.weight")):
                yield name, self.columns(tensor)
            elif name.endswith(CUT_BY_ROWS):
                yield name, self.rows(tensor)
            elif name.endswith(".conv1d.weight"):
                yield name, self.delta_net_qkv(tensor)
            else:
                yield name, tensor


def held_by(config, checkpoint, sizes, number):
    d, stage, t = np.unravel_index(number, [sizes["dp"], sizes["pp"], sizes["tp"]])
    first, last = stage == 0, stage == sizes["pp"] - 1
    rank = Rank(config.get("text_config", config), sizes["tp"], t, sizes["ep"], sizes["dp"], d)
    model = "model.language_model." if "text_config" in config else "model."
    embedding = model + "embed_tokens.weight"
    held = {}
    if first:
        held[embedding] = rank.vocabulary(checkpoint[embedding])
        held |= {n: rank.tower(n, x) for n, x in checkpoint.items() if ".visual." in n}
    for layer in layers_of_stage(rank.config["num_hidden_layers"], sizes["pp"], stage):
        prefix = f"{model}layers.{layer}."
        tensors = {n: x for n, x in checkpoint.items() if n.startswith(prefix)}
        # Scales are cut like their weights, but that of a row serves all of its columns.
        for end, how in [
            ("_scale_inv", replace(rank, block=128)),
            ("_scale", replace(rank, cuts_columns=False)),
        ]:
            scales = {n.removesuffix(end): tensors.pop(n) for n in list(tensors) if n.endswith(end)}
            held.update((name + end, scale) for name, scale in how.layer(scales))
        held.update(rank.layer(tensors))
    if last:
        held[model + "norm.weight"] = checkpoint[model + "norm.weight"]
        if not config["tie_word_embeddings"]:
            held[HEAD] = rank.vocabulary(checkpoint[HEAD])
        elif not first:
            held[HEAD] = rank.vocabulary(checkpoint[embedding])
    return held


def parse_sizes(typed):
    pairs = (item.split("=") for item in typed.split(","))
    return defaultdict(lambda: 1, {key: int(value) for key, value in pairs})


def check_dumps(dump, model, rollout, layout="plain", engines=None):
    config = json.loads((model / "config.json").read_text())
    checkpoint = read_checkpoint(model)
    sizes = parse_sizes(rollout)
    files = set()
    for number in range(sizes["tp"] * sizes["pp"] * sizes["dp"]):
        held = held_by(config, checkpoint, sizes, number)
        expected = lay_out(config, held, layout.split(","))
        for engine in engines or range(sizes["replicas"]):
            path = dump / f"engine{engine}-rank{number}.safetensors"
            files.add(path)
            actual = read_file(path)
            assert sorted(actual) == sorted(expected), path.name
            for name, want in expected.items():
                got, where = actual[name], f"{name} in {path.name}"
                assert (got.dtype, got.array.shape) == (want.dtype, want.array.shape), where
                assert np.array_equal(got.array, want.array), where
    assert set(dump.iterdir()) == files
