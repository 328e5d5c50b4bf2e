"""A Qwen3.5-MoE in the real megatron-core updates real SGLang servers through the plug-in."""

import contextlib
from concurrent import futures
from types import SimpleNamespace

import pytest
from actors import COLOCATED, ActorError
from ranks import free_port
from rollout import serving, write_checkpoint
from safetensors.torch import load_file

LAYOUTS = {"tp": {"tp": 2}, "ep": {"ep": 2}}
SEED = 7  # of the exports


@pytest.fixture(scope="module")
def world(start_actor, base, tmp_path_factory):
    """Two servers, of which each has started from the export of one layout."""
    world = SimpleNamespace(engines={}, cold={}, scores={}, bytes={})
    with contextlib.ExitStack() as stack:
        for layout, mode in ("tp", "colocated"), ("ep", "distributed"):
            with start_actor(base, **LAYOUTS[layout]) as actor:
                actor.train(SEED)
                tensors, collectives = actor.exported()
            assert collectives or layout != "tp", "the count must show a gather"
            folder = write_checkpoint(tmp_path_factory.mktemp(layout) / "export", base, tensors)
            engine = world.engines[mode] = stack.enter_context(serving(folder, mode == "colocated"))
            world.cold[layout], world.scores[layout] = engine.cold, engine.scores()
        world.bytes["distributed"] = sum(it.nbytes for it in tensors.values())
        stored = load_file(folder / "model.safetensors")
        world.bytes["colocated"] = sum(it.nbytes for it in stored.values())  # with the tower
        yield world


def assert_holds_export(world, engine, layout):
    assert not engine.differs_from(world.cold[layout])
    assert engine.scores() == world.scores[layout]


@pytest.mark.parametrize("mode", ["colocated", "distributed"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_server_equals_a_cold_load_of_the_export(start_actor, base, world, layout, mode):
    engine = world.engines[mode]
    with start_actor(base, **LAYOUTS[layout], **COLOCATED if mode == "colocated" else {}) as actor:
        actor.set_engines({0: engine.url})
        engine.take_update(actor)
        assert engine.scores() != world.scores[layout]

        actor.train(SEED)
        changing = engine.take_update(actor)
        assert_holds_export(world, engine, layout)

        before = engine.post_processings()
        unchanging = engine.take_update(actor)
        assert_holds_export(world, engine, layout)
        assert engine.post_processings() > before

    assert (changing["changed"], unchanging["changed"]) == (True, False)
    assert (unchanging["version"], unchanging["attachments"]) == (3, 1)
    assert changing["collectives"] == unchanging["collectives"] == 0
    assert changing["holds_ring"] == (mode == "distributed")
    ratio = changing["bytes_sent_max"] / (world.bytes[mode] / 2)
    print(f"a rank sent at most {ratio:.3f} times its share")
    assert 1 <= ratio <= 1.1


def test_beside_a_critic_it_attaches_again_only_to_new_engines(start_actor, base, world):
    """The actor has a layer for multi-token prediction, and these servers have no draft.

    One server loses its vision tower, and the other keeps it.
    """
    losing, keeping = world.engines["colocated"], world.engines["distributed"]
    flags = {"use_critic": True, "offload_train": True, "mtp_num_layers": 1}
    flags |= {"update_weight_start_version": 40, "has_factory": True}
    with start_actor(base, ep=2, **flags) as actor:
        actor.set_engines({0: losing.url, 1: None, 2: keeping.url})  # 1 is the second node of 0
        losing.take_update(actor)
        assert losing.take_update(actor)["attachments"] == 1

        actor.train(SEED)
        actor.set_engines({0: losing.url, 1: None, 3: keeping.url})  # a new one may get that port
        result = losing.take_update(actor)
    assert (result["version"], result["attachments"], result["holds_ring"]) == (43, 2, False)
    assert keeping.server.version() == "43"
    for engine in losing, keeping:
        assert_holds_export(world, engine, "ep")


def test_after_a_failure_generation_stays_paused(start_actor, base, world):
    engine = world.engines["distributed"]
    with start_actor(base, pp=2) as actor, futures.ThreadPoolExecutor() as pool:
        actor.set_engines({0: f"http://127.0.0.1:{free_port()}"})
        with pytest.raises(ActorError, match=r"EngineError: rank 0: .*127.0.0.1.*no reply"):
            actor.update()

        actor.set_engines({1: engine.url})
        engine.take_update(actor)
        actor.train(SEED)
        engine.fault.touch()
        with pytest.raises(ActorError, match="in post-processing"):
            actor.update()
        engine.fault.unlink()
        assert engine.server.version() == "incomplete"
        request = pool.submit(engine.scores)
        assert not futures.wait([request], timeout=1).done

        assert engine.take_update(actor)["version"] == 2
        assert request.result() == world.scores["ep"]  # neither layout cuts a tensor
        assert_holds_export(world, engine, "ep")


def test_through_the_gateway(start_actor, base, world):
    engine = world.engines["distributed"]
    flags = {"sglang_custom_weight_loader": None, "weightcast": {"gateway": True}}
    with start_actor(base, tp=2, **flags) as actor:
        actor.set_engines({0: engine.url})
        engine.take_update(actor)
        assert engine.differs_from(world.cold["tp"])
        actor.train(SEED)
        engine.take_update(actor)
    assert_holds_export(world, engine, "tp")


@pytest.mark.parametrize("mode", ["colocated", "distributed"])
def test_miles(start_actor, base, world, mode):
    engine = world.engines[mode]
    flags = {"framework": "miles", "pause_generation_mode": "retract"}
    with start_actor(base, tp=2, **flags, **COLOCATED if mode == "colocated" else {}) as actor:
        actor.set_engines({0: engine.url, 1: None})
        engine.take_update(actor)
        actor.train(SEED)
        assert engine.take_update(actor)["attachments"] == 2
        assert_holds_export(world, engine, "tp")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"sglang_custom_weight_loader": None}, "add --sglang-custom-weight-loader weightcast"),
        ({"update_weight_transport": "disk"}, "--update-weight-transport disk does not work"),
        ({"framework": "miles", "lora_rank": 8}, "LoRA adapters"),
        ({"weightcast": {"options": {"deltas": True}}}, "`weightcast.options` .* keys mode,"),
        ({"weightcast": {"gateway": True}, **COLOCATED}, "with --colocate, leave out"),
        ({"moe_router_topk": 3}, "num_experts_per_tok=2 in the config, but moe_router_topk=3"),
    ],
)
def test_what_cannot_work_is_refused_when_the_actor_starts(start_actor, base, flags, message):
    with pytest.raises(ActorError, match=message), start_actor(base, tp=2, **flags):
        pass
