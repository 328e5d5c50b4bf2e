import contextlib
import functools
from pathlib import Path

import member
import pytest
import ranks
import sample
import torch
import torch.distributed as dist

import weightcast as wc
from weightcast._store import split_address


def gloo(store, rank, size, timeout):
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = timeout
    return dist.ProcessGroupGloo(store, rank, size, options)


def update_twice(**join_options):
    """With a release between, which makes the backend anew."""
    sent, held = sample.weights(), sample.weights(1)
    options = wc.Options(share_rings=False)
    roles = sample.trainer(sent), sample.rollout(held)
    with sample.served(*roles, options, **join_options) as (source, engine):
        source.update(1)
        source.release()
        engine.release()
        sent["a"].neg_()
        source.update(2)
    assert sample.equal(sent, held)


def test_trainer_rank_0_hosts_a_store_that_is_named_by_its_address():
    update_twice(store=f"127.0.0.1:{ranks.free_port()}")


def test_a_hosted_store_is_torchs_and_serves_two_worlds():
    store, port = wc.host_store()
    dist.TCPStore("127.0.0.1", port).set("key", "value")
    assert store.get("key") == b"value"
    first = ranks.worlds(2, [1], store=store, name="first")
    second = ranks.worlds(1, [2, 1], store=store, name="second")
    assert [(world.rank, world.size) for world in first] == [(0, 3), (1, 3), (2, 3)]
    assert [world.rank for world in second] == [0, 1, 2, 3]


def test_a_callable_makes_the_backend():
    made = []
    update_twice(backend=lambda *arguments: made.append(arguments[1:3]) or gloo(*arguments))
    assert sorted(made) == [(0, 2), (0, 2), (1, 2), (1, 2)]


@pytest.mark.parametrize("backend", [None, "gloo"])
def test_ranks_listen_on_the_given_address_and_gloo_runs_only_if_named(backend):
    tasks = Path("/proc/self/task")
    old_tasks, old_sockets = set(tasks.iterdir()), member.listening()
    roles = sample.trainer(), sample.rollout(), wc.Options(share_rings=False)
    with sample.served(*roles, backend=backend, address="127.0.0.2") as (source, _):
        source.update(1)
        assert {host for host, _ in member.listening() - old_sockets} == {"127.0.0.2"}
        names = ""
        for task in set(tasks.iterdir()) - old_tasks:
            with contextlib.suppress(OSError):  # the thread has ended
                names += (task / "comm").read_text()
    assert ("gloo" in names) == (backend == "gloo")


@pytest.mark.parametrize("backend", ["gloo", gloo])
def test_a_backend_is_aborted_in_mid_transfer_and_made_anew(backend):
    class FailingOnce(wc.Layout):
        def post_process(self, parameter, canonical):
            if failures:
                raise failures.pop()
            parameter.runtime[0].copy_(canonical[0])

    failures = [ValueError("once")]
    sent = {str(number): torch.randn(1 << 14) for number in range(32)}
    held = {name: torch.zeros_like(tensor) for name, tensor in sent.items()}
    parameters = [
        wc.Parameter(it.name, it.canonical, it.runtime, FailingOnce())
        for it in sample.parameters(held)
    ]
    roles = sample.trainer(sent), wc.Rollout(parameters=parameters)
    options = wc.Options(share_rings=False, bucket_bytes=1 << 16)
    store = f"127.0.0.1:{ranks.free_port()}"
    with sample.served(*roles, options, store=store, backend=backend) as (source, _):
        with pytest.raises(wc.HookError, match="once"):
            source.update(1)
        source.update(2)
    assert sample.equal(sent, held)


def test_a_registered_backend_is_made_with_no_default_group():
    names = []

    def extended(options, _):
        names.append(options.group_id)
        return gloo(options.store, options.group_rank, options.group_size, options.timeout)

    dist.Backend.register_backend("plain_gloo", gloo, devices="cpu")
    dist.Backend.register_backend("extended_gloo", extended, extended_api=True, devices="cpu")
    update_twice(backend="plain_gloo")
    update_twice(backend="extended_gloo")
    assert names[0] == names[1] != names[2] == names[3]
    assert not dist.is_initialized()


def test_a_factory_that_gives_no_backend_is_a_transport_error():
    with pytest.raises(wc.TransportError, match=r"a Backend of torch\.distributed, not str"):
        update_twice(backend=lambda *_: "gloo")


def test_rank_and_size_default_to_torchruns(monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "job", "RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    join = functools.partial(wc.join_trainer, dist.HashStore(), engines=0)
    world, _ = ranks.in_threads(join, lambda: join(rank=0, size=2))
    assert (world.rank, world.size) == (1, 2)


def test_an_ipv6_host_is_in_brackets():
    assert split_address("[::1]:29500") == ("::1", 29500)


@pytest.mark.parametrize(
    ("store", "options", "message"),
    [
        *((text, {}, "host:port") for text in ("localhost", "::1:80", ":80", "tcp://localhost:80")),
        *((f"127.0.0.1:{port}", {}, "host:port") for port in ("0", "65536", "http", "80/path")),
        (None, {}, r"a Store of torch\.distributed, not NoneType"),
        (dist.HashStore(), {"backend": "hccl"}, "import the package that registers it"),
        (dist.HashStore(), {"backend": "nccl"}, "leave out backend"),
        (dist.HashStore(), {"backend_device": "cuda"}, "name a backend"),
        (dist.HashStore(), {"secret": ""}, "the secret is empty"),
        (dist.HashStore(), {"rank": 0}, "both rank and size"),
        (dist.HashStore(), {"name": 1}, "name: expected a str"),
    ],
)
def test_a_wrong_argument_says_what_to_do(store, options, message):
    with pytest.raises(wc.UsageError, match=message):
        wc.join_trainer(store, join_timeout=5, **options)


def test_an_engine_that_never_comes_ends_the_wait():
    with pytest.raises(wc.LostRankError):
        wc.join_trainer(dist.HashStore(), join_timeout=0.2)
