"""Updates between processes. One trainer rank feeds two engines, so that one of them relays."""

import copy
import time
from functools import partial

import pytest
import torch
import weights
from processes import DEVICE, TIMEOUT, Route, run

import weightcast as wc

VERSIONS = (1, 2, 3)
ALL_RIGHT = [(version, []) for version in VERSIONS]


def llama(seed):
    from transformers import LlamaConfig, LlamaForCausalLM  # The other tests' ranks do without it.

    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=301, **sizes, **heads)).eval()
    for parameter in model.parameters():
        parameter.detach().normal_(0, 0.1)  # Norms would otherwise be the same in every version.
    return model.requires_grad_(False)


def train_llama(rank):
    model = llama(0).to(DEVICE)
    with rank.join(wc.from_module(model, dtype=torch.bfloat16)) as trainer:
        for version in VERSIONS:
            weights.write_late(model.state_dict(), llama(version).to(DEVICE).state_dict())
            trainer.update(version)
        trainer.check()
        return trainer.transport


def serve_llama(rank):
    model = llama(99).to(DEVICE, torch.bfloat16)
    cold = copy.deepcopy(model)
    tokens = torch.arange(12, device=DEVICE).view(2, 6)

    def state(of):
        return of.state_dict() | {"logits": of(tokens).logits}

    seen = []
    with rank.join(wc.into_transformers(model)) as engine:
        for _ in VERSIONS:
            engine.receive(TIMEOUT)
            with engine.gate.enter(timeout=0) as version:
                cold.load_state_dict(llama(version).state_dict())
                seen.append((version, weights.differing(state(model), state(cold))))
        assert engine.receive(TIMEOUT).is_check
    return seen


@pytest.mark.parametrize("route", Route.among("wire", "colocated"))
def test_a_float32_module_gives_transformers_engines_the_weights_and_logits_of_a_cold_load(route):
    transport, *seen = run(route, [train_llama], [serve_llama] * 2)
    assert transport == route.transport
    assert seen == [ALL_RIGHT] * 2


def send(rank, **options):
    """Gives the share of each update's buckets that went as deltas."""
    values = partial(weights.values, sparse=options.get("delta", False))
    held = values(0)
    shares = []
    with rank.join(weights.trainer(held), bucket_bytes=weights.BUCKET_BYTES, **options) as trainer:
        for version in VERSIONS:
            new = values(version)
            weights.write_late(held, new)
            report = trainer.update(version)
            shares.append(report.delta_buckets / report.buckets)
            rank.meet(f"served {version}")
        trainer.check()
    return shares


def receive(rank, **options):
    values = partial(weights.values, sparse=options.get("delta", False))
    held = weights.values(99)
    seen = []
    with rank.join(weights.rollout(held), bucket_bytes=weights.BUCKET_BYTES, **options) as engine:
        for version in VERSIONS:
            engine.receive(TIMEOUT)
            seen.append(weights.served(engine, held, values))
            rank.meet(f"served {version}")
        assert engine.receive(TIMEOUT).is_check
    return seen


@pytest.mark.parametrize("route", Route.among("wire", "colocated"))
def test_plain_parameters_get_every_byte_that_the_stream_had_yet_to_write(route):
    shares, *seen = run(route, [send], [receive] * 2)
    assert seen == [ALL_RIGHT] * 2
    assert shares == [0, 0, 0]


@pytest.mark.parametrize("route", Route.among("wire", "colocated"))
def test_deltas_give_the_same_bytes(route):
    shares, *seen = run(route, [partial(send, delta=True)], [partial(receive, delta=True)] * 2)
    assert seen == [ALL_RIGHT] * 2
    assert shares == [0, 1, 1]


def generate(rank, **options):
    """Runs steps beside `serve()`. Gives each version that they met, with what was wrong in it."""
    held = weights.values(99)
    expected = {version: weights.values(version) for version in VERSIONS}
    seen, errors = {}, []
    with rank.join(weights.rollout(held), bucket_bytes=weights.BUCKET_BYTES, **options) as engine:
        service = engine.serve(on_error=errors.append)
        while VERSIONS[-1] not in seen and not errors:
            with engine.gate.enter(timeout=TIMEOUT) as version:
                wrong = weights.differing(held, expected[version])
            if version not in seen:
                rank.tell(f"served {version}/{rank.number}")
            seen[version] = sorted({*seen.get(version, ()), *wrong})
            time.sleep(0.002)
        assert not errors, errors
        service.join(TIMEOUT)
    assert not errors, errors
    return list(seen.items())


@pytest.mark.parametrize("route", Route.among("wire", "host"))
def test_no_step_beside_a_staged_update_sees_two_versions(route):
    _, *seen = run(route, [partial(send, mode="staged")], [partial(generate, mode="staged")] * 2)
    assert seen == [ALL_RIGHT] * 2


def send_while_training(rank):
    held, garbage = weights.values(0), weights.values(98)
    with rank.join(weights.trainer(held), bucket_bytes=weights.BUCKET_BYTES) as trainer:
        for version in VERSIONS:
            new = weights.values(version)
            weights.write_late(held, new)
            with trainer.update_async(version) as pending:
                pending.wait_source_free(TIMEOUT)
                for name, tensor in held.items():
                    tensor.copy_(garbage[name])
            rank.meet(f"served {version}")


@pytest.mark.parametrize("route", Route.among("wire", "host"))
def test_update_async_follows_the_callers_stream_and_is_done_with_a_free_source(route):
    _, *seen = run(route, [send_while_training], [generate] * 2)
    assert seen == [ALL_RIGHT] * 2
