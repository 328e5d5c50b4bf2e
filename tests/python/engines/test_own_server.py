"""The manual's `Server`, run as it is printed, with nothing but the public API."""

import contextlib
import functools
import pickle
import re
import threading
import traceback
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from ranks import in_threads

import weightcast as wc

PAGE = (Path(__file__).parents[3] / "docs" / "python.md").read_text()
SAMPLE = {"wc": wc, "contextlib": contextlib, "functools": functools}
exec(re.search(r"## A server of your own.*?```python\n(.*?)```", PAGE, re.S)[1], SAMPLE)
MyServer = SAMPLE["MyServer"]


class StandIn:
    """An inference server whose workers are threads."""

    def __init__(self, url, size=1):
        self.url, self.paused, self.flushes = url, False, 0
        self.workers = [
            SimpleNamespace(rank=rank, size=size, model=torch.nn.Linear(4, 4), broadcaster=None)
            for rank in range(size)
        ]

    def on_workers(self, function):
        in_threads(*(functools.partial(function, it) for it in self.workers))

    def is_paused(self):
        return self.paused

    def pause(self):
        self.paused = True

    def resume(self):
        self.paused = False

    def flush_caches(self):
        assert self.paused
        self.flushes += 1

    def serves(self, model):
        return not self.paused and all(it.model.weight.equal(model.weight) for it in self.workers)


def test_it_takes_every_call_of_an_attachment():
    model, llms = torch.nn.Linear(4, 4), [StandIn("one", 2), StandIn("other")]
    with wc.attach(wc.from_module(model), [MyServer(it) for it in llms]) as engines:
        assert engines.update(1).engines == 2
        assert all(it.serves(model) and it.flushes == 1 for it in llms)
        engines.check()
        engines.release()
        model.weight.data.add_(1)
        with pytest.raises(wc.MismatchError):
            engines.check()
        engines.update(2, resume=False)
        assert all(it.paused for it in llms)
        engines.resume()
    assert all(it.serves(model) for it in llms)


@pytest.mark.parametrize("kind", [OSError, wc.UsageError])
def test_an_error_drops_it_unless_that_is_a_usage_error(kind):
    def fail():
        raise kind("no")

    model, sound, faulty = torch.nn.Linear(4, 4), StandIn("sound"), StandIn("faulty")
    servers, options = [MyServer(sound), MyServer(faulty)], wc.Options(min_engines=1)
    with wc.attach(wc.from_module(model), servers, options=options) as engines:
        engines.update(1)
        faulty.is_paused = fail
        if kind is OSError:
            assert [it.engine for it in engines.update(2).dropped] == [1]
        else:
            with pytest.raises(wc.EngineError, match="my server at faulty failed to get ready: no"):
                engines.update(2)
    assert sound.serves(model)


def test_a_server_that_cannot_join_lets_the_workers_of_another_go():
    seen = []

    class Refusing(MyServer):
        def join(self, info):
            seen.append(pickle.loads(pickle.dumps(info)))
            raise RuntimeError(f"cannot parse {info.secret}")

    class Waiting(MyServer):
        def join(self, info):
            with pytest.raises(wc.Error):
                super().join(info)
            left.set()

    left = threading.Event()
    servers = [Waiting(StandIn("waiting")), Refusing(StandIn("refusing"))]
    with pytest.raises(wc.EngineError, match=r"refusing failed to join.*cannot parse") as caught:
        wc.attach(wc.from_module(torch.nn.Linear(4, 4)), servers)
    assert left.wait(60)
    assert seen[0].secret not in repr(seen) + "".join(traceback.format_exception(caught.value))


def test_a_resume_that_has_timed_out_never_lands_during_a_later_update():
    def resume_late():
        may_resume.wait(60)
        llm.paused = False

    model, llm, may_resume = torch.nn.Linear(4, 4), StandIn("slow"), threading.Event()
    with wc.attach(wc.from_module(model), [MyServer(llm)], options=wc.Options(timeout=2)) as it:
        llm.resume = resume_late
        with pytest.raises(wc.EngineError, match="did not resume"):
            it.update(1)
        del llm.resume
        held = model.weight.detach().clone()
        model.weight.data.add_(1)
        with pytest.raises(wc.EngineError, match="did not pause"):
            it.update(2)
        assert llm.workers[0].model.weight.equal(held)
        may_resume.set()
        it.update(3)
        assert llm.workers[0].model.weight.equal(model.weight)


def test_a_server_that_is_dropped_for_a_slow_resume_is_paused_again_after_it():
    def resume_late():
        may_resume.wait(60)
        slow.paused = False
        has_resumed.set()

    def pause():
        slow.paused = True
        if has_resumed.is_set():
            is_paused_again.set()

    may_resume, has_resumed, is_paused_again = (threading.Event() for _ in range(3))
    model, slow = torch.nn.Linear(4, 4), StandIn("slow")
    slow.resume, slow.pause = resume_late, pause
    servers, options = (
        [MyServer(StandIn("sound")), MyServer(slow)],
        wc.Options(min_engines=1, timeout=2),
    )
    with wc.attach(wc.from_module(model), servers, options=options) as engines:
        assert [it.engine for it in engines.update(1).dropped] == [1]
        engines.update(2)
        may_resume.set()
        assert is_paused_again.wait(60)
