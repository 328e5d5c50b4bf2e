"""A real SGLang server on the CPU: a small Qwen3-MoE on two ranks, with torch-native kernels."""

import base64
import dataclasses
import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist
from servers import KEY
from small_moe import CONFIG, OPTIONS, attached, checkpoint

import weightcast as wc
from weightcast._doctor._command import main as doctor
from weightcast._engines.sglang import _group


@pytest.fixture(params=["gateway", "loader"])
def target(request, server):
    return [server.url] if request.param == "gateway" else server.url


def test_doctor_starts_the_loader_and_leaves_the_server_as_it_is(server, capsys):
    """It comes first, so that the loader has had no call."""
    before, pauses = (server.state(), server.version()), server.count("/pause_generation")
    words = [server.url, "--admin-key", KEY, "--checkpoint", str(server.folder / "0")]
    for flags, workers in (
        ([], "give --start-loader"),
        (["--start-loader"], "2 of 2"),
        ([], "2 of 2"),
    ):
        status = doctor([*words, *flags])
        report = capsys.readouterr().out
        assert status == 0, report
        for found in (workers, "bfloat16, not quantised, tp=2 pp=1 dp=1", "config matches"):
            assert found in report
    assert (server.state(), server.version()) == before
    assert server.count("/pause_generation") == pauses


def test_nothing_of_a_dummy_load_is_left_or_may_be(server, target):
    """It precedes the loader's updates, after which its workers know that all was written."""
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
        while not request.done() and not server.is_busy():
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
        while server.is_busy():  # which flushes the cache
            time.sleep(0.005)
    assert server.state() == server.from_disk[2]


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
