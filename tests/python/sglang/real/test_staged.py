"""A real server receives the next version while it generates."""

import contextlib
import dataclasses
import os
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from rollouts import await_that, steady_load
from servers import FORKS, started
from small_moe import OPTIONS, SPECS, attached, checkpoint, client, loads_from_disk, write

import weightcast as wc

# The trainer holds a fifth of the model at a time, so its stream ends in mid-transfer.
STAGED = dataclasses.replace(OPTIONS, mode="staged", max_open_bytes=1 << 18, bucket_bytes=1 << 15)
LOADER, PAUSE = "/update_weights_from_tensor", "/pause_generation"


@contextlib.contextmanager
def streaming(url, **arguments):
    """Gives the attachment, and a function that sends a seed, and calls `midway` near its end."""
    current = {}

    def read():
        *most, last = checkpoint(current["seed"]).items()
        yield from most
        current["midway"]()
        yield last

    def update(seed, midway=lambda: None):
        current.update(seed=seed, midway=midway)
        return attachment.update(seed)

    trainer = wc.from_stream(read, manifest=SPECS)
    with wc.attach(trainer, [client(url)], options=STAGED, **arguments) as attachment:
        yield attachment, update


def sample(server):
    """The version that a reply names, and its log-probabilities. It shares no cached prefix."""
    reply = server.generate(extra_key=uuid.uuid4().hex)
    is_whole = reply["meta_info"]["finish_reason"]["type"] == "length"
    scores = reply["meta_info"].get("output_token_logprobs") if is_whole else None
    return wc.versions_of(reply)[0].single if is_whole else None, scores


def assert_serves(server, seed):
    assert client(server.url).version() == seed
    assert sample(server) == (seed, server.from_disk[seed][1])


def test_the_old_version_is_served_until_one_call_installs_the_new(server):
    with streaming(server.url, pause="keep") as (_, update):
        update(1)
        assert server.state() == server.from_disk[1]  # which fills the cache
        before = {route: server.count(route) for route in (LOADER, PAUSE, "/flush_cache")}
        update(2, midway=lambda: assert_serves(server, 1))
        assert all(server.count(route) == count + 1 for route, count in before.items())
        assert server.state() == server.from_disk[2]


def assert_updates_under_load(server, pause):
    with attached(server.url, options=STAGED, pause=pause) as (_, update):
        update(0)
        with steady_load([lambda *_: [sample(server)]]) as [samples]:
            for seed in (1, 2):
                update(seed)
                await_that(lambda seed=seed: seed in dict(samples), f"version {seed} had sampled")
    for version, scores in samples:
        assert pause != "wait" or version is not None
        assert version is None or scores == server.from_disk[version][1]


@pytest.mark.parametrize("pause", ["abort", "wait"])
def test_requests_in_flight_equal_a_cold_load_of_their_version(server, pause):
    assert_updates_under_load(server, pause)


def test_an_abort_returns_the_tokens_so_far(server):
    with attached(server.url, options=STAGED) as (_, update):
        update(1)
        with server.long_request() as request:
            server.generate(3)  # Meanwhile the request gains a token too.
            update(2)
            reply = request.result()
    assert reply["meta_info"]["finish_reason"]["type"] == "abort"
    assert wc.versions_of(reply)[0].spans == ((1, 0, len(reply["output_ids"])),)
    assert server.state() == server.from_disk[2]


def test_an_abort_reaches_the_samples_of_a_request_that_is_in_prefill(server):
    with attached(server.url, options=STAGED) as (_, update), ThreadPoolExecutor() as pool:
        request = pool.submit(server.generate, 2000, n=4, input_ids=[9] * 2000)
        await_that(lambda: "[9, 9, 9" in server.log.read_text(), "the request had arrived")
        update(1)
        try:
            replies = request.result(60)
        finally:
            server.ask("/abort_request", abort_all=True)
    assert [it["meta_info"]["finish_reason"]["type"] for it in replies] == ["abort"] * 4


def test_a_delta_is_staged(server):
    weights = checkpoint(1)
    trainer = wc.Trainer(shards=[wc.Shard.whole(*it) for it in weights.items()])
    options = dataclasses.replace(OPTIONS, mode="staged", delta=True)
    with wc.attach(trainer, [client(server.url)], options=options) as attachment:
        sizes = []
        for version in range(3):
            for tensor in weights.values() if version else ():
                tensor.view(-1)[::499].neg_()
            sizes.append(attachment.update(version).bytes_received_max)
            assert (server.state() == server.from_disk[1]) == (version != 1)
    assert max(sizes[1:]) < 0.05 * sizes[0]


def test_a_check_a_status_a_refusal_and_another_attach_leave_requests_alone(server):
    with attached(server.url, options=STAGED) as (attachment, update):
        update(1)
        before = server.count(LOADER), server.count(PAUSE)
        with server.long_request() as request:
            attachment.check()
            assert [(it.version, it.is_fit) for it in attachment.status()] == [(1, True)]
            with pytest.raises(wc.Error, match=r"only a part of.*qkv_proj"):
                attachment.update(2, only=["*.q_proj.weight"])
            with pytest.raises(wc.Error, match="another trainer"):
                attached(server.url, take_over=False).__enter__()
            attachment.close()
            with attached(server.url, options=STAGED):
                server.generate(2)
            assert not request.done()
    assert (server.count(LOADER), server.count(PAUSE)) == before
    assert_serves(server, 1)


def test_a_failure_in_mid_transfer_leaves_the_old_version_without_a_pause(server):
    with streaming(server.url) as (_, update):
        update(1)
        pauses = server.count(PAUSE)
        with pytest.raises(wc.Error, match="by zero"):
            update(2, midway=lambda: 1 / 0)
        assert server.count(PAUSE) == pauses
        assert_serves(server, 1)
        update(2)
        assert_serves(server, 2)


def die_in_mid_transfer(url):
    with streaming(url) as (_, update):
        update(1)
        update(2, midway=lambda: os.kill(os.getpid(), signal.SIGKILL))


def assert_outlives_its_trainer(server):
    trainer = FORKS.Process(target=die_in_mid_transfer, args=(server.url,))
    trainer.start()
    trainer.join(240)
    assert trainer.exitcode == -signal.SIGKILL
    assert_serves(server, 1)
    with attached(server.url, options=STAGED, take_over=False) as (_, update):
        update(2)
    assert_serves(server, 2)


def test_a_trainer_that_dies_in_mid_transfer_leaves_the_old_version(server):
    assert_outlives_its_trainer(server)


def test_a_release_or_another_load_in_mid_transfer_fails_the_update(server):
    def release():
        server.ask("/release_memory_occupation")
        server.ask("/resume_memory_occupation")

    def load():
        path = str(server.folder / "0")
        server.ask("/update_weights_from_disk", model_path=path, weight_version="0")

    with streaming(server.url) as (_, update):
        update(1)
        for midway, served in ((release, 1), (load, 0)):
            with pytest.raises(wc.Error):
                update(2, midway)
            assert_serves(server, served)
        update(2)
        assert_serves(server, 2)


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "overlaps"), [("--pp-size 2", False), ("", True)])
def test_the_schedulers_other_loops(tmp_path, flags, overlaps):
    with started(write(tmp_path / "0", 0), flags, overlaps=overlaps) as server:
        assert server.ask("/server_info")["disable_overlap_schedule"] != overlaps
        server.from_disk = loads_from_disk(server, tmp_path, (1, 2, 0))
        for pause in ("abort", "keep", "wait"):
            assert_updates_under_load(server, pause)
        assert_outlives_its_trainer(server)
