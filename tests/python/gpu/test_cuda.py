"""What only CUDA and NCCL can get wrong."""

import queue

import pytest
import torch
import weights
from processes import TIMEOUT, Route, run

import weightcast as wc

VERSIONS = (1, 2)


def send_during_captures(rank):
    held = weights.values(0)
    with rank.join(weights.trainer(held), mode="staged") as trainer:
        for version in VERSIONS:
            new = weights.values(version)
            weights.write_late(held, new)
            rank.wait_for(f"capturing {version}")
            trainer.update(version)
        rank.meet("done")


def capture_while_serving(rank):
    held = weights.values(0)

    def first_half(tensors):
        return tensors["dense"].float() * 2

    def second_half(hidden, tensors):
        return hidden + tensors["transposed"][0, 0]

    second_half(first_half(held), held)  # A capture should not be what loads the kernels.
    outcomes, seen = queue.SimpleQueue(), []
    with (
        rank.join(weights.rollout(held, initial_version=0), mode="staged") as engine,
        engine.serve(on_update=outcomes.put, on_error=outcomes.put),
    ):
        # The first update makes the ring and the second copy, and the other finds them.
        for version in VERSIONS:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="global"):
                hidden = first_half(held)
                rank.tell(f"capturing {version}")
                outcome = outcomes.get(timeout=2 * TIMEOUT)
                assert isinstance(outcome, wc.Report), outcome
                output = second_half(hidden, held)
            with engine.gate.enter(timeout=0) as served:
                graph.replay()
                new = weights.values(served)
                expected = new | {"output": second_half(first_half(new), new)}
                seen.append((served, weights.differing(held | {"output": output}, expected)))
        rank.meet("done")
    return seen


def test_a_graph_is_captured_in_global_mode_while_serve_takes_a_staged_update():
    _, seen = run(Route.host, [send_during_captures], [capture_while_serving])
    assert seen == [(version, []) for version in VERSIONS]


def send_in_vain(rank):
    with rank.join(weights.trainer(weights.values(1))) as trainer:
        with pytest.raises(wc.TransportError) as caught:
            trainer.update(1)
        rank.meet("failed")
    return caught.value.rank, str(caught.value)


def keep_serving(rank):
    held = weights.values(0)
    with rank.join(weights.rollout(held, initial_version=0)) as engine:
        with pytest.raises(wc.TransportError) as caught:
            engine.receive(TIMEOUT)
        assert engine.gate.version == 0, f"the engine is closed after: {caught.value}"
        rank.meet("failed")
        return caught.value.rank, weights.served(engine, held)


# NCCL takes the interface that is named or none. On the trainer, making the id fails. On the
# engine, joining fails while the trainer is waiting for it.
@pytest.mark.parametrize("culprit", [0, 1])
def test_a_wrong_interface_fails_the_update_and_leaves_the_old_version_serving(culprit):
    wrong = {culprit: {"NCCL_SOCKET_IFNAME": "=nosuchif0"}}
    (blamed, message), engine = run(Route.wire, [send_in_vain], [keep_serving], wrong)
    assert blamed == culprit, message
    assert "NCCL" in message
    assert engine == (culprit, (0, []))
