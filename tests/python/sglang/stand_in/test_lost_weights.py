"""Weights that a dummy start, a release or a restart would leave wrong, against the stand-in."""

import pytest
import torch
from jobs import LOADER, Job, engine
from offers import EMBEDDING, HEAD, NORM, NOVEL, refused, without
from stand_in import RefusedError
from stand_in_model import checkpoint

import weightcast as wc


def test_dummy_weights_take_a_whole_model_and_no_frozen_part(either):
    server = either(load_format="dummy")
    refused(server, "dummy.*embed_tokens", without(EMBEDDING), frozen=[EMBEDDING])
    refused(server, "dummy.*embed_tokens", frozen=[EMBEDDING])  # though the trainer has it
    with Job([engine(server, frozen=["*.inv_freq"])]) as job:
        job.update(1)
    assert server.holds(1)


def test_dummy_weights_are_refused_with_a_buffer_that_no_checkpoint_holds(either):
    server = either(load_format="dummy", config=NOVEL, stored=checkpoint(0))
    server.workers[0].model.model.register_buffer("normalizer", torch.tensor(8.0))
    refused(server, "dummy")


def test_a_server_that_can_lose_its_weights_takes_no_frozen_part(either):
    message = "embed_tokens.*--enable-weights-cpu-backup"
    refused(either(enable_memory_saver=True), message, without(EMBEDDING), frozen=[EMBEDDING])
    server = either(enable_memory_saver=True, enable_weights_cpu_backup=True)
    with Job([engine(server, frozen=[EMBEDDING])], without(EMBEDDING)) as job:
        job.update(1)
        server.release_and_resume("weights")
        job.update(2, [NORM])


def test_the_gateway_does_not_send_half_of_a_fused_weight(serve):
    plain, half = serve(blocked=False), serve(blocked=False)
    with pytest.raises(wc.Error, match="q_a_proj"):
        Job([engine(plain), engine(half, frozen=["*.q_a_proj.weight"])]).update(1)
    assert half.holds(0)


def test_a_release_without_a_backup_needs_a_full_update(either):
    server = either(enable_memory_saver=True)
    with Job([engine(server)]) as job:
        job.update(1)
        server.release_and_resume("weights")
        with pytest.raises(wc.EngineError, match="send a full update"):
            job.update(2, [NORM])
        assert server.log.count("pause_generation") == 1
        with pytest.raises(wc.EngineError, match=r"release.*dropped the weights; send a full"):
            job.attachment.resume()
        assert server.log.count("continue_generation") == 1
        job.update(2, resume=False)
        job.attachment.resume()
    assert (server.holds(2), server.version, server.is_paused) == (True, "2", False)


@pytest.mark.parametrize("memory_saver", [False, True])
def test_a_failed_first_update_leaves_a_dummy_server_as_it_was(either, memory_saver):
    def refuse():
        raise RefusedError("busy")

    server, busy = either(load_format="dummy", enable_memory_saver=memory_saver), either()
    busy.before["pause_generation"] = refuse
    with Job([engine(server), engine(busy)]) as job:
        with pytest.raises(wc.EngineError, match="busy"):
            job.update(1)
        assert (server.version, server.is_paused) == ("default", False)
        busy.before.clear()
        job.update(1)

        server.release_and_resume("weights")
        busy.before["pause_generation"] = refuse
        with pytest.raises(wc.EngineError, match="busy"):
            job.update(2)
    assert (server.version, server.is_paused) == (
        "incomplete" if memory_saver else "1",
        memory_saver,
    )


def test_a_server_that_has_restarted_since_its_update_is_not_resumed(either):
    server = either()
    with Job([engine(server)]) as job:
        job.update(1, resume=False)
        server.restart(load_format="dummy")
        with pytest.raises(wc.EngineError, match=r"restarted|no longer reports"):
            job.attachment.resume()
    assert "continue_generation" not in server.log


def test_the_loader_takes_a_partial_update_after_a_release_of_the_cache_alone(serve):
    server = serve(custom_weight_loader=[LOADER], enable_memory_saver=True)
    with Job([engine(server)]) as job:
        job.update(1)
        server.release_and_resume("kv_cache")
        job.update(2, [NORM])


def test_a_tower_that_the_trainer_lacks_must_outlast_a_release(serve):
    settings = {"config": NOVEL, "stored": checkpoint(0) | {"visual.w": torch.ones(2)}}
    refused(serve(enable_memory_saver=True, **settings), r"would lose visual\.w")
    with Job([engine(serve(**settings))]) as job:
        job.update(1)


@pytest.mark.parametrize(
    "flag", [{"offload_group_size": 2}, {"kt_weight_path": "/w"}, {"weight_cache_mode": "client"}]
)
def test_weights_out_of_the_loaders_reach_are_refused(either, flag):
    refused(either(**flag), "--" + next(iter(flag)).replace("_", "-"))


@pytest.mark.parametrize(
    "upset",
    [
        lambda server: server.restart(),
        lambda server: server.restart(weight_version="1"),
        lambda server: setattr(server, "version", "9"),
    ],
    ids=["restarted", "restarted under the same version", "updated by another"],
)
def test_a_partial_update_needs_every_server_at_the_last_version(either, upset):
    sound, other = either(), either()
    with Job([engine(sound), engine(other)]) as job:
        job.update(1)
        upset(other)
        with pytest.raises(wc.EngineError, match=f"{other.url}.*send a full update"):
            job.update(2, [NORM])
    assert (sound.log + other.log).count("pause_generation") == 2


def test_the_gateway_takes_a_restarted_server_back_unless_its_flags_differ(serve):
    server = serve(blocked=False)
    with Job([engine(server, frozen=[HEAD])], without(HEAD)) as job:
        job.update(1)
        server.restart()
        job.update(0)
        assert server.holds(0)
        server.restart(load_format="dummy")
        with pytest.raises(wc.EngineError, match="other flags; attach again"):
            job.update(2)
    assert server.log.count("pause_generation") == 2
