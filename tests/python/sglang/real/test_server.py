"""A real SGLang server on the CPU: a small Qwen3-MoE on two ranks, with torch-native kernels."""

import base64
import contextlib
import dataclasses
import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import httpx
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from servers import KEY, started

import weightcast as wc
from weightcast._engines.sglang import _group

CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 250,
    "hidden_size": 128,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
SPECS = wc.Model.parse(json.dumps(CONFIG)).tensors()
OPTIONS = wc.Options(timeout=120, join_timeout=120)


def checkpoint(seed):
    generator = torch.Generator().manual_seed(seed)
    noise = {spec.name: 0.1 * torch.randn(spec.shape, generator=generator) for spec in SPECS}
    return {name: (it + ("norm" in name)).bfloat16() for name, it in noise.items()}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folders = {seed: tmp_path_factory.mktemp("model") for seed in (0, 1, 2)}
    for seed, folder in folders.items():
        (folder / "config.json").write_text(json.dumps(CONFIG))
        save_file(checkpoint(seed), folder / "model.safetensors")
    flags = "--tp-size 2 --load-format dummy --log-requests --log-requests-level 3"
    with started(folders[0], flags) as server:
        server.from_disk = {}  # by seed, what it gives after loading that checkpoint by itself
        with attached([server.url]) as (_, update):
            update(1)
        server.after_dummy = server.state()
        for seed in (1, 2, 0):
            path = str(folders[seed])
            server.ask("/update_weights_from_disk", model_path=path, load_format="auto")
            server.from_disk[seed] = server.state()
        for part in zip(*server.from_disk.values(), strict=True):
            assert len(set(map(str, part))) == 3
        yield server


@contextlib.contextmanager
def attached(target, **arguments):
    """Gives the attachment, and a function that sends the checkpoint of a seed."""
    weights = checkpoint(0)
    trainer = wc.Trainer(shards=[wc.Shard.whole(name, it) for name, it in weights.items()])
    engine = wc.SGLang(target, admin_key=KEY, gateway_bytes=200_000)

    def update(seed, **arguments):
        for name, tensor in checkpoint(seed).items():
            weights[name].copy_(tensor)
        return attachment.update(seed, **arguments)

    with wc.attach(trainer, [engine], options=OPTIONS, **arguments) as attachment:
        yield attachment, update


@pytest.fixture(params=["gateway", "loader"])
def target(request, server):
    return [server.url] if request.param == "gateway" else server.url


def test_nothing_of_a_dummy_load_is_left_or_may_be(server, target):
    """It comes first, since the loader's workers know when an update has written a tensor."""
    assert server.after_dummy == server.from_disk[1]
    frozen = wc.SGLang(target, admin_key=KEY, frozen=["model.embed_tokens.weight"])
    with pytest.raises(wc.Error, match=r"dummy.*embed_tokens"):
        wc.attach(wc.from_stream(checkpoint(0).items), [frozen], options=OPTIONS)


def test_another_rotary_base_is_refused_and_the_same_config_is_not(server, target):
    def attach(config):
        trainer = wc.from_stream(checkpoint(1).items, config=config)
        return wc.attach(trainer, [wc.SGLang(target, admin_key=KEY)], options=OPTIONS)

    with pytest.raises(wc.Error, match="rope_theta"):
        attach(CONFIG | {"rope_theta": 10.0})
    with attach(CONFIG) as attachment:
        attachment.update(1)
        attachment.update(2, only=["model.norm.weight"])
    assert server.state() == server.from_disk[1]


def test_the_server_logs_neither_the_secret_nor_the_request_that_holds_it(server):
    engine = wc.SGLang(server.url, admin_key=KEY)
    with wc.attach(wc.from_stream(checkpoint(1).items), [engine], options=OPTIONS) as attachment:
        attachment.update(1)
    secret = engine._info.secret.encode()
    log = server.log.read_bytes()
    assert b"/update_weights_from_tensor" in log
    assert secret not in log
    assert not any(base64.b64encode(secret[at : at + 48]) in log for at in range(3))


def test_an_update_gives_what_loading_the_checkpoint_does(server, target):
    with attached(target) as (attachment, update):
        for seed in (1, 2, 1):
            report = update(seed)
            assert server.state() == server.from_disk[seed]
            assert server.version() == str(seed)
        attachment.check()
        attachment.release()
        update(0)
        assert server.state() == server.from_disk[0]
    share = report.bytes_received_max / sum(it.nbytes for it in checkpoint(0).values())
    assert 1 <= share < 1.01 if isinstance(target, list) else 0.5 < share < 0.52


@pytest.mark.parametrize("pause", ["abort", "keep", "wait"])
def test_a_running_request_is_aborted_kept_or_awaited(server, target, pause):
    with attached(target, pause=pause) as (_, update), ThreadPoolExecutor() as pool:
        update(1)
        # Only an awaited request is short. The others must outlast the update on any machine.
        request = pool.submit(server.generate, 100 if pause == "wait" else 4000)
        while not request.done() and not is_busy(server):
            time.sleep(0.005)
        server.generate(3)  # Meanwhile the request gains a token too.
        update(2)
        if pause == "keep":
            server.generate(3)
            assert not request.done()
            server.ask("/abort_request", abort_all=True)
        outcome = request.result()["meta_info"]
    assert outcome["finish_reason"]["type"] == ("length" if pause == "wait" else "abort")
    if pause != "abort":
        versions = [span["version"] for span in outcome["weight_versions"]]
        assert versions == (["1", "2"] if pause == "keep" else ["1"])
    if pause == "keep":
        # The cache has the kept request's context, whose longer prefill may have rounded otherwise.
        [[found, *_]] = server.generate(1)["meta_info"]["output_token_logprobs"]
        old, new = (server.from_disk[seed][1][0][0] for seed in (1, 2))
        assert abs(found - new) < abs(old - new) / 4
        while is_busy(server):  # which flushes the cache
            time.sleep(0.005)
    assert server.state() == server.from_disk[2]


def is_busy(server):
    headers = {"Authorization": f"Bearer {KEY}"}
    return httpx.post(f"{server.url}/flush_cache", headers=headers, trust_env=False).is_error


def test_a_failed_load_leaves_it_paused_until_an_update_heals_it(server, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"vocab_size": 200}))
    wrong = {name: it[:200] if len(it) == 250 else it for name, it in checkpoint(1).items()}
    trainer = wc.Trainer(shards=[wc.Shard.whole(name, it) for name, it in wrong.items()])
    with pytest.raises(wc.EngineError, match=r"not the trainer's model(.|\n)*embed_tokens"):
        wc.attach(trainer, [wc.SGLang([server.url], admin_key=KEY)], options=OPTIONS)

    misled = wc.SGLang([server.url], admin_key=KEY, config=tmp_path)
    attachment = wc.attach(trainer, [misled], options=OPTIONS)
    with attachment, pytest.raises(wc.EngineError, match=r"400.*Failed to update parameter"):
        attachment.update(7)
    assert server.version() == "incomplete"
    with ThreadPoolExecutor() as pool, attached(server.url) as (_, update):
        request = pool.submit(server.generate)
        update(2)
        assert request.result()["meta_info"]["output_token_logprobs"] == server.from_disk[2][1]


def test_a_colocated_cycle_needs_only_the_weights_awake(server):
    with attached(server.url) as (attachment, update):
        server.ask("/release_memory_occupation")
        with pytest.raises(wc.EngineError, match="asleep"):
            update(1)
        server.ask("/resume_memory_occupation", tags=["weights"])
        update(1, resume=False)
        server.ask("/resume_memory_occupation")
        attachment.resume()
    assert server.state() == server.from_disk[1]


def test_tensors_of_two_dtypes_are_fused_into_one_shard(server):
    weights = {name: it.float() if "q_proj" in name else it for name, it in checkpoint(2).items()}
    trainer = wc.Trainer(shards=[wc.Shard.whole(name, it) for name, it in weights.items()])
    with wc.attach(trainer, [wc.SGLang(server.url, admin_key=KEY)], options=OPTIONS) as attachment:
        report = attachment.update(2)
    assert report.bytes_received_max < 0.55 * sum(it.nbytes for it in weights.values())
    assert server.state() == server.from_disk[2]


def test_a_delta_reaches_linear_layers_and_experts(server):
    weights = checkpoint(1)
    trainer = wc.Trainer(shards=[wc.Shard.whole(name, it) for name, it in weights.items()])
    options = dataclasses.replace(OPTIONS, delta=True)
    changed = [
        it for name, it in weights.items() if name.endswith(("o_proj.weight", "up_proj.weight"))
    ]
    for tensor in changed:
        tensor[0].neg_()
    with wc.attach(trainer, [wc.SGLang(server.url, admin_key=KEY)], options=options) as attachment:
        dense = attachment.update(1).bytes_received_max
        for tensor in changed:
            tensor[0].neg_()
        assert attachment.update(2).bytes_received_max < 0.05 * dense
    assert server.state() == server.from_disk[1]


def test_the_call_that_makes_an_nccl_group_meets_the_server(server, monkeypatch):
    """With Gloo in NCCL's place."""

    def make_backend(group, port, size):
        store = dist.PrefixStore(group._key, dist.TCPStore("127.0.0.1", port))
        return _group.torch_group("gloo", store, group._key, size, timedelta(seconds=60))

    monkeypatch.setattr(_group.Group, "_make_backend", make_backend)
    with attached([server.url]) as (_, update):
        update(0)
    assert server.state() == server.from_disk[0]


def test_a_wrong_key_is_named(server, target):
    trainer = wc.Trainer(shards=[wc.Shard.whole(name, it) for name, it in checkpoint(0).items()])
    with pytest.raises(wc.EngineError, match=f"{server.url}.*401"):
        wc.attach(trainer, [wc.SGLang(target, admin_key="wrong")], options=OPTIONS)
