"""An attachment's secret, and what a process without it can do at the store."""

import base64
import functools
import json
import threading
import traceback

import pytest
import torch.distributed as dist
from driving import OPTIONS, Source, attach
from ranks import free_port, in_threads
from stand_in import StandIn, served, weights

import weightcast as wc
from weightcast import _core


class Watched(StandIn):
    """Keeps the orders that it gets, and calls `on_order` before its workers see each."""

    def __init__(self, on_order=lambda order: None):
        super().__init__()
        self.orders, self.on_order = [], on_order

    def hand_out(self, order):
        self.orders.append(json.loads(order))
        self.on_order(self.orders[-1])
        super().hand_out(order)


def train(engine, port, rank, work=lambda engines: engines.update(1)):
    trainer = Source([("embed", "gate"), ("up", "norm")][rank]).trainer
    place = {"rank": rank, "size": 2, "port": port}
    with wc.attach(trainer, [wc.VLLM(engine)], options=OPTIONS, **place) as engines:
        return work(engines)


def test_each_attachment_has_a_secret_of_its_own_that_is_not_in_the_store(monkeypatch):
    monkeypatch.setenv("WEIGHTCAST_SECRET", "the default")
    secrets = set()
    for port in (free_port(), free_port()):
        stored = []

        def read_store(order, port=port, stored=stored):
            store = dist.TCPStore("127.0.0.1", port)
            stored.extend(store.get(key) for key in store.list_keys())

        engine = Watched(read_store)
        in_threads(*(functools.partial(train, engine, port, rank) for rank in (0, 1)))
        (secret,) = {order["secret"] for order in engine.orders}
        assert stored
        assert not any(secret.encode() in it or b"the default" in it for it in stored)
        secrets.add(secret)
    assert len(secrets - {"the default"}) == 2


def test_a_lone_trainer_and_its_servers_need_no_default_secret(monkeypatch):
    monkeypatch.setenv("WEIGHTCAST_SECRET", " ")  # which would be refused
    with attach(StandIn(2)) as engines:
        engines.update(1)


def test_trainer_ranks_with_different_secrets_are_refused_before_any_request(monkeypatch):
    monkeypatch.setattr(_core, "derive_key", lambda _: str(threading.get_ident()).encode())
    engine, port = StandIn(), free_port()

    def fail(rank):
        with pytest.raises(wc.UsageError, match=r"different secrets.*WEIGHTCAST_SECRET"):
            train(engine, port, rank)

    in_threads(lambda: fail(0), lambda: fail(1))
    assert not [entry for entry in engine.log if entry.startswith("/")]


def test_unsigned_answers_and_notices_are_passed_over():
    port = free_port()

    def write_unsigned(order):
        store = dist.TCPStore("127.0.0.1", port)
        answer = {"worker": 0, "error": "unsigned", "kind": "EngineError"}
        for key, message in [(order["key"], answer), ("attach/failures", ["Error", "unsigned"])]:
            store.append(key, f"\n{'0' * 64} {json.dumps(message)}\n".encode() + b"\xff")
            store.check([key])
        if order["action"] == "join":
            threading.Event().wait(0.3)  # the trainer looks for notices while it waits

    engine = Watched(write_unsigned)
    with attach(engine, port=port) as engines:
        engines.update(1)
    assert engine.holds(weights(1))


@pytest.mark.parametrize("encode", [bytes, base64.b64encode])
def test_a_reply_that_quotes_the_request_is_reported_without_the_secret(encode, caplog):
    def refuse(order):
        quoted.append(encode(json.dumps(order).encode()).decode())
        raise ValueError(f"cannot parse {quoted[-1]}")

    engine, quoted = Watched(), []
    with served(engine) as url, attach(url) as engines:
        engine.on_order = refuse
        with pytest.raises(wc.EngineError, match="cannot parse") as caught:
            engines.update(1)
    engine.receivers[0].close()
    shown = caplog.text + "".join(traceback.format_exception(caught.value))
    assert engine.orders[0]["secret"] not in shown
    assert quoted[0] not in shown


def test_a_worker_whose_trainer_has_gone_prints_no_stack_trace(capfd, caplog):
    engine = Watched()
    with attach(engine) as engines:
        engines.update(1)
    for _ in range(2):  # over its old connection, and then over none
        engine.receivers[0].carry_out(json.dumps(engine.orders[0]))
        engine.restart()
    assert caplog.text.count("could not answer the trainer") == 2
    assert "frame #" not in capfd.readouterr().err + caplog.text


def test_a_worker_that_has_lost_its_trainer_keeps_away_from_the_store(monkeypatch):
    """A trainer that is killed closes its connections one by one, the store's perhaps last."""

    def lose_trainer(*_, **__):
        raise wc.LostRankError("rank 0 has died", 0)

    with attach(StandIn()) as engines:
        monkeypatch.setattr(wc.Broadcaster, "receive", lose_trainer)
        with pytest.raises(wc.EngineError, match="no worker answered"):
            engines.update(1)
