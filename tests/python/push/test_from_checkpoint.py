"""`from_checkpoint`, into engines that are plain tensors."""

import collections
import functools
import json
import math
import os
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from folders import save
from ranks import broadcasters, free_port, in_threads, succeed

import weightcast as wc
from weightcast._config import check_config
from weightcast._push import _trainer
from weightcast._push._ranks import Ranks

SHAPES = {"embed": (700, 8), "stack": (3, 40, 20), "wide": (2, 900), "scalar": (), "none": (0, 4)}


def weights(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def taking(tensors, **settings):
    parameters = [wc.Parameter.from_shards(k, [wc.Shard.whole(k, v)]) for k, v in tensors.items()]
    return wc.Rollout(parameters=parameters, **settings)


def update(trainers, rollout, **options):
    with (
        broadcasters(trainers, [[rollout]], wc.Options(**options)) as (*senders, engine),
        engine.serve(on_error=lambda _: None),
    ):
        in_threads(*(functools.partial(it.update, 1) for it in senders))


def equal(ours, theirs):
    return all(torch.equal(tensor, theirs[name]) for name, tensor in ours.items())


def on_ranks(folders, progress=None):
    """Each rank's trainer, or its error."""
    store = dist.HashStore()

    def make(rank):
        own = progress and functools.partial(progress, rank)
        try:
            return _trainer.open_trainer(
                folders[rank], None, (), (), bool, own, Ranks(store, rank, len(folders))
            )
        except wc.Error as error:
            return error

    return in_threads(*(functools.partial(make, rank) for rank in range(len(folders))))


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(_trainer, "_PIECE_BYTES", 1024)


@pytest.mark.parametrize(("files", "size"), [(1, 1), (3, 3)])
def test_ranks_send_equal_shares_of_every_shape(tmp_path, files, size):
    folder, held, read = save(tmp_path, weights(1), files), weights(0), collections.Counter()
    trainers = on_ranks([folder] * size, lambda rank, stage, n: read.update({(stage, rank): n}))
    update(trainers, taking(held))
    assert equal(held, weights(1))
    total = sum(it.nbytes for it in held.values())
    for stage in ("checking", "sending"):
        shares = [read[stage, rank] for rank in range(size)]
        assert sum(shares) == total
        assert max(shares) - min(shares) <= 1024


def test_ranks_with_different_checkpoints_all_refuse(tmp_path):
    one, other = save(tmp_path / "one", weights(1)), save(tmp_path / "other", weights(2))
    for folders, words in (
        ([one, other], "rank 1 has other weights"),
        ([one, "/"], "has no config"),
    ):
        for error in on_ranks(folders):
            assert isinstance(error, wc.CheckpointError)
            assert words in str(error)


@pytest.mark.parametrize(
    ("name", "config", "is_ignored"),
    [
        ("model.layers.0.self_attn.rotary_emb.inv_freq", {}, True),
        ("mtp.fc.weight", {}, True),
        ("model.layers.2.enorm.weight", {"num_nextn_predict_layers": 1}, True),
        ("model.layers.2.enorm.weight", {"num_nextn_predict_layers": 0}, False),
        ("model.layers.1.mlp.up_proj.bias", {"num_nextn_predict_layers": 1}, False),
    ],
)
def test_only_what_no_model_reads_may_lack_a_place(tmp_path, name, config, is_ignored):
    extra = {name: torch.full((4,), torch.nan)}  # which would be refused if it were read
    folder = save(tmp_path, weights(1) | extra, num_hidden_layers=2, **config)
    if not is_ignored:
        with pytest.raises(wc.PlanError, match=name.rpartition(".")[0]):
            update([wc.from_checkpoint(folder)], taking(weights(0)))
    held = weights(0)
    update([wc.from_checkpoint(folder, ignore=[] if is_ignored else [name])], taking(held))
    assert equal(held, weights(1))


@pytest.mark.parametrize("layers", [1, 1.0, "1", 1.5, True])
def test_a_layer_count_in_another_form_is_read_or_named(tmp_path, layers):
    tensors = {f"model.layers.{at}.weight": torch.ones(4) for at in range(2)}
    folder = save(tmp_path, tensors, num_hidden_layers=layers, num_nextn_predict_layers=1)
    if layers is True or layers == 1.5:
        with pytest.raises(wc.CheckpointError, match=f"num_hidden_layers is {layers}"):
            wc.from_checkpoint(folder)
    else:
        assert list(wc.from_checkpoint(folder).ignore) == ["model.layers.1.weight"]


@pytest.mark.parametrize("drafts", [False, True])
def test_drafts_are_offered_if_asked(tmp_path, drafts):
    folder, offered = save(tmp_path, weights(1) | {"mtp.fc.weight": torch.ones(4)}), {}

    def take_all(specs):
        offered.update({it.name: torch.zeros(it.shape) for it in specs})
        return taking(offered).parameters

    update([wc.from_checkpoint(folder, drafts=drafts)], wc.Rollout(get_parameters=take_all))
    assert ("mtp.fc.weight" in offered) == drafts


def truncate(path):
    os.truncate(path, 500)


def replace_with_the_same_times(path):
    other, status = save(path.parent / "other", weights(2)) / path.name, path.stat()
    os.utime(other, ns=(status.st_atime_ns, status.st_mtime_ns))
    other.replace(path)


@pytest.mark.parametrize("damage", [truncate, replace_with_the_same_times, os.unlink])
@pytest.mark.parametrize(("when", "mode"), [("checking", "in_place"), ("sending", "staged")])
def test_a_file_that_changes_in_mid_update_leaves_the_old_weights(tmp_path, damage, when, mode):
    folder, held, reads = save(tmp_path, weights(1)), weights(0), collections.Counter()

    def progress(stage, _):
        reads[stage] += 1
        if stage == when and reads[stage] == 20:
            damage(folder / "model.safetensors")

    trainer = wc.from_checkpoint(folder, progress=progress)
    with pytest.raises(wc.HookError, match=r"cannot read .*model\.safetensors") as raised:
        update([trainer], taking(held), mode=mode, bucket_bytes=1024)
    assert isinstance(raised.value.__cause__, wc.CheckpointError)
    assert equal(held, weights(0))


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (torch.tensor([1, torch.nan]).bfloat16(), "a NaN in odd"),
        (torch.tensor([1, -torch.inf]).half(), "an infinity in odd"),
        (torch.zeros(256, 128), "128 KiB of zeros.* in odd"),
        (torch.zeros(256, 256, dtype=torch.int8), "64 KiB of zeros.* in odd"),
    ],
)
def test_values_that_show_damage_are_refused_unless_they_are_meant(
    tmp_path, monkeypatch, tensor, words
):
    monkeypatch.setattr(_trainer, "_PIECE_BYTES", 1 << 20)
    folder, held = save(tmp_path, {"odd": tensor}), {"odd": torch.ones_like(tensor)}
    with pytest.raises(wc.HookError, match=words):
        update([wc.from_checkpoint(folder)], taking(held))
    assert (held["odd"] == 1).all()
    update([wc.from_checkpoint(folder, unchecked=["o*"])], taking(held))
    assert torch.equal(held["odd"].view(torch.uint8), tensor.view(torch.uint8))


def test_bounds_zero_points_and_padding_are_no_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(_trainer, "_PIECE_BYTES", 64 << 10)
    tensors = {
        "input_max": torch.tensor(torch.inf),
        "gate": torch.zeros(64, 64),
        "down.g_idx": torch.zeros(18944, dtype=torch.int32),
        "up.weight_offset": torch.zeros(18944, 1),
        "up.qzeros": torch.zeros(128, 128, dtype=torch.int32),
        "embed": torch.cat([torch.ones(128, 128), torch.zeros(128, 128)]),
    }
    held = {name: torch.ones_like(it) for name, it in tensors.items()}
    update([wc.from_checkpoint(save(tmp_path, tensors))], taking(held))
    assert equal(held, tensors)


def test_a_link_that_moves_on_does_not_change_what_is_sent(tmp_path):
    latest, held = tmp_path / "latest", weights(0)
    latest.symlink_to(save(tmp_path / "1", weights(1)))
    trainer = wc.from_checkpoint(latest)
    latest.unlink()
    latest.symlink_to(save(tmp_path / "2", weights(2)))
    update([trainer], taking(held))
    assert equal(held, weights(1))


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"adapter_config.json": "{}", "adapter_model.safetensors": ""}, "PEFT adapter.*from_lora"),
        ({"config.json": '{"a": 1}', "pytorch_model.bin": ""}, "pickled.*save_pretrained"),
        ({"model.safetensors": ""}, "has no config.json"),
        ({"config.json": '{"a": 1'}, "cannot read .*config.json"),
        ({"config.json": "[]"}, "no JSON object"),
    ],
)
def test_a_folder_of_another_kind_is_refused(tmp_path, files, words):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(wc.CheckpointError, match=words):
        wc.from_checkpoint(tmp_path)


def test_a_path_that_is_no_folder_is_refused(tmp_path):
    folder = save(tmp_path, weights(1))
    with pytest.raises(wc.CheckpointError, match="is a file"):
        wc.from_checkpoint(folder / "model.safetensors")
    with pytest.raises(wc.CheckpointError, match=r"there is no folder \S+absent$"):
        wc.from_checkpoint(str(folder / "absent"))
    with pytest.raises(wc.UsageError, match="only a model on the Hub has a revision"):
        wc.from_checkpoint(folder, revision="v2")


def test_a_revision_on_the_hub_is_read_from_the_cache_when_offline(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--org--toy"
    (repository / "refs").mkdir(parents=True)
    for seed, reference in ((1, "main"), (2, "v2")):
        (repository / "refs" / reference).write_text(str(seed) * 40)
        save(repository / "snapshots" / (str(seed) * 40), weights(seed), files=seed)
    for seed, revision in ((1, None), (2, "v2")):
        held = weights(0)
        update([wc.from_checkpoint("org/toy", revision=revision)], taking(held))
        assert equal(held, weights(seed))

    with pytest.raises(wc.CheckpointError, match=r"no folder org/toy.*at revision v3"):
        wc.from_checkpoint("org/toy", revision="v3")
    (repository / "snapshots" / ("2" * 40) / "model-1.safetensors").unlink()
    with pytest.raises(wc.CheckpointError, match=r"its cache gives the model-1\.safetensors"):
        wc.from_checkpoint("org/toy", revision="v2")


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"damp_percent": 0.1, "checkpoint_format": "gptq"}, None),
        ({"desc_act": True}, "desc_act"),
        ({"sym": False}, "sym"),
        ({"checkpoint_format": "gptq_v2"}, "checkpoint_format"),
    ],
)
def test_codes_of_another_scheme_with_the_same_shapes_are_refused(tmp_path, change, field):
    ours = wc.from_checkpoint(save(tmp_path, weights(1), quantization_config=GPTQ | change)).config
    theirs = json.dumps({"model_type": "toy", "quantization_config": GPTQ})
    if field:
        with pytest.raises(wc.ModelError, match=rf"differ in quantization_config\.{field} "):
            check_config(ours, theirs)
    check_config(ours, theirs, ["quantization_config"] if field else [])


def used():
    """The bytes that this process holds, has held at most, and has read."""
    text = Path("/proc/self/status").read_text() + Path("/proc/self/io").read_text()
    held, peak, read = (re.search(rf"{it}:\s+(\d+)", text)[1] for it in ("VmRSS", "VmHWM", "rchar"))
    return int(held) << 10, int(peak) << 10, int(read)


def send(folder, address, **options):
    """Gives the bytes by which this process grew, and those that it read."""
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    held, _, read = used()
    trainer = wc.from_checkpoint(folder, ignore=["frozen"])
    with wc.Broadcaster(wc.join_trainer(address), trainer, options=wc.Options(**options)) as sender:
        sender.update(1)
    _, peak, now_read = used()
    return peak - held, now_read - read


def send_from_a_process(folder, address):
    code = "import sys, test_from_checkpoint as it; print(list(it.send(*sys.argv[1:])))"
    code = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); {code}"
    return json.loads(succeed([sys.executable, "-c", code, folder, address]).splitlines()[-1])


@pytest.mark.parametrize(
    ("rows", "layers", "bound", "sender", "options"),
    [
        (
            1024,
            12,
            64 << 20,
            send,
            {"bucket_bytes": 1 << 19},
        ),  # whose process holds the receivers too
        pytest.param(4096, 24, 128 << 20, send_from_a_process, {}, marks=pytest.mark.slow),
    ],
    ids=["160 MiB", "1 GiB"],
)
def test_memory_is_bounded_and_only_what_is_sent_is_read(
    tmp_path, monkeypatch, rows, layers, bound, sender, options
):
    monkeypatch.setattr(_trainer, "_PIECE_BYTES", 1 << 19)
    sent = {"large": (8 * rows, 4096)} | {f"layer{at}": (rows, 4096) for at in range(layers)}
    shapes = sent | dict.fromkeys(["mtp.fc.weight", "frozen"], sent["large"])
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape}
        header[name]["data_offsets"] = [end, end := end + 2 * math.prod(shape)]
    text = json.dumps(header).encode()
    file = save(tmp_path, {}) / "model.safetensors"
    file.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(file, 8 + len(text) + end)  # zeros, which take no room on the disk
    with file.open("r+b") as opened:
        for at in range(0, end, 1 << 19):  # a piece that is all zeros would be refused
            os.pwrite(opened.fileno(), b"\1", 8 + len(text) + at)
    address = f"127.0.0.1:{free_port()}"
    # All tensors of a rank are written before the sender begins, and so are no part of its growth.
    halves = [
        {
            name: torch.ones(shapes[name][0], 2048, dtype=torch.bfloat16)
            for name in (*sent, "frozen")
        }
        for _ in range(2)
    ]

    def receive(rank):
        """One of two ranks that take columns, and so both need every piece."""
        parameters = [
            wc.Parameter.from_shards(name, [wc.Shard(name, shapes[name], (0, rank * 2048), half)])
            for name, half in halves[rank].items()
        ]
        world = wc.join_engine(address, rank=rank, size=2, join_timeout=120)
        rollout = wc.Rollout(parameters=parameters, frozen=["frozen"])
        with wc.Broadcaster(world, rollout, options=wc.Options(**options)) as engine:
            engine.receive()
        return [name for name, half in halves[rank].items() if half[-1].any()]

    (growth, read), *unwritten = in_threads(
        functools.partial(sender, tmp_path, address, **options),
        *(functools.partial(receive, rank) for rank in range(2)),
    )
    print(f"the sender grew by {growth >> 20} MiB, and read {read >> 20} MiB")
    size = sum(2 * math.prod(it) for it in sent.values())
    assert unwritten == [["frozen"]] * 2
    assert growth < bound <= 2 * math.prod(sent["large"])
    assert 2 * size <= read < 2.01 * size
