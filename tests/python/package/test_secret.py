"""Only processes that have the job's secret can join it."""

import contextlib
import socket
import stat

import member
import pytest
import torch.distributed as dist
from member import hear_all
from test_logging import wait_until

import weightcast as wc

OPTIONS = wc.Options(min_engines=1)
SECRET = "correct horse battery staple"


@pytest.fixture
def start(tmp_path):
    """Its processes share a new home folder, log everything, and are given no secret."""
    usual = {"HOME": tmp_path, "WEIGHTCAST_SECRET": None}
    with member.starter() as start:

        def start_logging(**changes):
            process = start(**usual | changes)
            process.ask("log_everything")
            return process

        yield start_logging


def running_job(start, **seat):
    port = start().ask("host_store")
    trainer = start().tell("train", port, OPTIONS, elastic=True, **seat)
    engine = start().tell("serve", port, OPTIONS, **seat)
    hear_all(trainer, engine)
    trainer.ask("update", 1)
    return port, trainer, engine


def write_secret(home, content, mode=0o600):
    path = home / ".weightcast" / "secret"
    path.parent.mkdir(parents=True)
    path.write_bytes(content)
    path.chmod(mode)


def test_a_shared_home_needs_no_set_up_and_keeps_strangers_out(start, tmp_path):
    port, trainer, engine = running_job(start)
    (path,) = (tmp_path / ".weightcast").iterdir()
    assert (path.name, stat.S_IMODE(path.stat().st_mode)) == ("secret", 0o600)

    (tmp_path / "other").mkdir()
    strangers = [({"HOME": tmp_path / "other"}, {}), ({"WEIGHTCAST_SECRET": "guess"}, {})]
    for environment, arguments in [*strangers, ({}, {"secret": "guess"})]:
        stranger = start(**environment)
        with pytest.raises(wc.PlanError, match="another secret"):
            stranger.ask("serve", port, OPTIONS, engine=1, **arguments)
        with pytest.raises(wc.PlanError, match="another secret"):
            stranger.ask("train", port, OPTIONS, elastic=True, **arguments)
    report = trainer.ask("update", 2)
    assert (report.engines, report.joined, report.dropped, engine.ask("look")) == (1, [], [], 2)


def test_the_argument_outranks_the_variable_which_outranks_the_file(start, tmp_path):
    write_secret(tmp_path, b"another")
    write_secret(tmp_path / "other", f"\ufeff{SECRET}\r\n".encode())
    port = start().ask("host_store")
    trainer = start(WEIGHTCAST_SECRET="another")
    hear_all(
        trainer.tell("train", port, OPTIONS, engines=2, secret=SECRET),
        start(WEIGHTCAST_SECRET=SECRET).tell("serve", port, OPTIONS, engine=0),
        start(HOME=tmp_path / "other").tell("serve", port, OPTIONS, engine=1),
    )
    assert trainer.ask("update", 1).engines == 2


@pytest.mark.parametrize("backend", [None, "gloo"])
def test_the_secret_is_in_neither_the_store_nor_the_log(start, tmp_path, backend):
    port, trainer, engine = running_job(start, secret=SECRET, backend=backend)
    stranger = start()
    with pytest.raises(wc.PlanError) as refusal:
        stranger.ask("join", port, engine=1, secret=SECRET + "s")
    store = dist.TCPStore("127.0.0.1", port)
    stored = [key.encode() + store.get(key) for key in store.list_keys()]
    assert stored
    # The library's lines reach `logging` on a thread of their own.
    wait_until(lambda: "DEBUG weightcast: planned" in trainer.output())
    said = [str(refusal.value), trainer.output(), engine.output(), stranger.output()]
    for text in [*stored, *map(str.encode, said)]:
        assert SECRET.encode() not in text
        assert SECRET.encode().hex().encode() not in text
    assert not (tmp_path / ".weightcast").exists()


def test_garbage_and_silence_on_a_ranks_ports_disturb_nobody(start):
    port, trainer, engine = running_job(start)
    addresses = trainer.ask("listening") | engine.ask("listening")
    assert {host for host, _ in addresses} == {"127.0.0.1"}
    with contextlib.ExitStack() as stack:
        for address in addresses:
            for garbage in (b"", b"\xff" * 4096, b"GET / HTTP/1.1\r\n\r\n"):
                stack.enter_context(socket.create_connection(address)).sendall(garbage)
        start().ask("serve", port, OPTIONS, engine=1)
        assert (trainer.ask("update", 2).engines, engine.ask("look")) == (2, 2)


@pytest.mark.parametrize(
    ("content", "mode", "message"),
    [
        (b" \n", 0o600, "empty"),
        (SECRET.encode("utf-16"), 0o600, "UTF-8"),
        (SECRET.encode(), 0o644, "chmod 600"),
    ],
)
def test_a_bad_file_is_refused_with_its_path(monkeypatch, tmp_path, content, mode, message):
    write_secret(tmp_path, content, mode)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("WEIGHTCAST_SECRET")
    with pytest.raises(wc.UsageError, match=rf"\.weightcast/secret: .*{message}"):
        wc.join_trainer(dist.HashStore(), engines=0)
