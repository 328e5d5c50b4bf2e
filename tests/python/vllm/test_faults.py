"""Fifty staged updates under load, while real servers are killed, frozen, restarted and added.

The seed orders the faults, and picks their victims and the steps at which they strike. Set
WEIGHTCAST_TEST_SEED for another run.
"""

import collections
import contextlib
import functools
import itertools
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from ranks import free_port
from remote_trainer import SMALL_BUFFERS, RemoteTrainer
from rollouts import PROMPTS, Sample, await_that
from versioned import Checkpoints, complete

import weightcast as wc

pytestmark = pytest.mark.slow

UPDATES = 50
TIMEOUT = 15
BEFORE_THE_COMMIT = ["inspect", "pause", "receive"]
AFTER_THE_COMMIT = ["finish", "set_version", "resume"]


class Node:
    """A server from its start to its end, with two clients that use it whether it is fit or not."""

    def __init__(self, run, port):
        self._run, self.port, self.is_doomed = run, port, False
        self._stack, self._is_over = contextlib.ExitStack(), threading.Event()
        self.server = self._stack.enter_context(run.checkpoints.serve(port=port))
        self.url, self._born = self.server.url, time.monotonic()
        self._latest = []  # the sample that the streaming client is filling
        self._clients = [run.pool.submit(self._send, stream) for stream in (False, True)]

    def is_generating(self):
        return any(0 < len(it.steps) < 12 for it in self._latest)

    def pauses(self):
        return self.server.log().count("POST /pause")

    def probe(self):
        [sample] = complete(self.server, [Sample(PROMPTS[-1])], 4, stream=False)
        self._run.samples.append(sample)
        return sample.versions.single

    def end(self):
        self.is_doomed = True
        self._is_over.set()
        with self._stack, contextlib.suppress(ProcessLookupError):
            self.server.signal(signal.SIGKILL)
            for client in self._clients:
                client.result()

    def _send(self, stream):
        for prompt in itertools.cycle(PROMPTS):
            self._run.is_busy.wait(1)  # a light load leaves the processor to a starting server
            if self._is_over.is_set():
                return
            asked, fit = self._run.latest_fit
            promised, samples = fit.get(self.url) if asked > self._born else None, [Sample(prompt)]
            if stream:
                self._latest = samples
            try:
                [sample] = complete(self.server, samples, 32, stream)
            except httpx.TransportError:
                assert self.is_doomed
                return
            self._run.samples.append(sample)
            if promised is not None:
                assert all(it is not None and it >= promised for it in sample.history), sample
                self._run.seen["requests to a fit server"] += 1


class Run:
    """Each fault is a method, which begins and ends with two servers that hold the version."""

    def __init__(self, seed, folder, pool):
        self.dice, self.folder, self.pool = random.Random(seed), folder, pool
        self.checkpoints = Checkpoints(folder)
        self.samples, self.seen, self.is_busy = [], collections.Counter(), threading.Event()
        self.nodes, self.current, self.trainer = [], [], None
        self.version = self.committed = 0
        self.latest_fit = (0, {})  # when the trainer was asked, and its answer
        self._is_over = threading.Event()
        self._router = pool.submit(self._watch)
        self._pauses = ["keep", self.dice.choice(["abort", "wait"])]
        self._catches_up = itertools.cycle(self.dice.sample([False, True], 2))

    def begin(self):
        self.current = list(self.pool.map(self._start, [free_port(), free_port()]))
        self._start_trainer(streams=True)
        self.update()

    def end(self):
        self._is_over.set()
        with contextlib.ExitStack() as stack:
            stack.callback(self._router.result)
            for node in self.nodes:
                stack.callback(node.end)
            if self.trainer:
                stack.callback(self.trainer.process.kill)

    def fit(self):
        """The version of each server that the trainer calls fit, by its URL."""
        statuses = self.trainer.status() if self.trainer else {}
        fit = {url: it["version"] for url, it in statuses.items() if it["is_fit"]}
        assert len(set(fit.values())) <= 1, statuses
        assert None not in fit.values(), statuses
        self.seen["statuses with several fit servers"] += len(fit) > 1
        return fit

    def update(self):
        is_async = self._may_overlap and self.dice.random() < 0.5
        report = self._send(is_async)
        self.committed = self.version
        self.seen.update(["updates", "async updates"] if is_async else ["updates"])
        self._check_the_fleet()
        return report

    def kill(self, step):
        """Without a step, the server dies and is back before the next update."""
        victim = self._pick()
        victim.is_doomed = True
        if step:
            self._strike(victim, step, signal.SIGKILL)
        self._end(victim)
        await_that(lambda: victim.url not in self.fit(), "a dead server was no longer fit")
        successor = self._start(victim.port)
        self._admit(successor, held=[None])
        self.seen["restarts"] += 1

    def freeze(self, step):
        victim, before = self._pick(), self.committed
        self._strike(victim, step, signal.SIGSTOP)
        victim.server.signal(signal.SIGCONT)
        self._admit(victim, held=[None, before, self.committed - 1])
        self.seen["freezes"] += 1

    def freeze_briefly(self):
        victim = self.dice.choice(self.current)
        step = self.dice.choice(BEFORE_THE_COMMIT + AFTER_THE_COMMIT)
        self.trainer.call("strike", victim.url, step, victim.server.pid, signal.SIGSTOP)
        updating = self.pool.submit(self.update)
        await_that(lambda: updating.done() or _state_of(victim) == "T", "the server had stopped")
        time.sleep(1)
        assert not updating.done(), updating.result()
        victim.server.signal(signal.SIGCONT)
        assert not updating.result().dropped
        self.seen["brief freezes"] += 1

    def replace(self):
        """Adds a third server. Then another is removed, misses an update, returns, and goes."""
        newcomer = self._start(free_port())
        self.trainer.call("add", newcomer.url)
        self._admit(newcomer, held=[None])
        self.update()
        leaver, held = self._pick(), self.committed
        self.trainer.call("remove", leaver.url)
        assert not self.update().dropped
        assert leaver.probe() == held
        self.trainer.call("add", leaver.url)
        self._admit(leaver, held=[None, held])
        self.current.remove(leaver)
        self.trainer.call("remove", leaver.url)
        self._end(leaver)
        self.seen["replacements"] += 1

    def kill_the_trainer(self):
        last_words, pauses = self.folder / "last words", [it.pauses() for it in self.current]
        self.trainer.call("die_in_the_next_transfer", last_words)
        with pytest.raises(EOFError):
            self._send(is_async=False)
        self.trainer.process.join()
        assert self.trainer.process.exitcode == -signal.SIGKILL
        given, total = map(int, last_words.read_text().split())
        held = SMALL_BUFFERS["max_open_bytes"] + 2 * SMALL_BUFFERS["bucket_bytes"]
        assert total / 3 + held < given < total  # a third had left it, and the end never did

        for wait in (0, TIMEOUT + 1):
            time.sleep(wait)
            assert [it.probe() for it in self.current] == [self.committed] * 2
        assert [it.pauses() for it in self.current] == pauses
        self._start_trainer(streams=False)
        assert [it.probe() for it in self.current] == [self.committed] * 2
        self.update()
        self.seen["deaths of the trainer"] += 1

    def _watch(self):
        while not self._is_over.wait(0.02):
            self.is_busy.wait(0.5)
            self.latest_fit = (time.monotonic(), self.fit())

    def _start(self, port):
        self.nodes.append(node := Node(self, port))
        return node

    def _end(self, node):
        self.nodes.remove(node)
        node.end()

    def _start_trainer(self, streams):
        """Only a stream shows how far a transfer is, and only shards can be sent asynchronously."""
        urls, self._may_overlap = [it.url for it in self.current], not streams
        pause = self._pauses.pop(self.dice.randrange(len(self._pauses)))
        self.trainer = RemoteTrainer(self.checkpoints[None], urls, pause, TIMEOUT, streams)

    def _pick(self):
        return self.current.pop(self.dice.randrange(len(self.current)))

    def _send(self, is_async):
        self.version += 1
        folder = self.checkpoints[self.version]
        print(f"update {self.version}" + ", asynchronous" * is_async)
        self.is_busy.set()
        try:
            await_that(self.current[0].is_generating, "a request was in flight")
            return self.trainer.call("update", self.version, folder, is_async)
        finally:
            self.is_busy.clear()

    def _strike(self, victim, step, number):
        """One update loses the victim, and another goes on without it."""
        print(f"{number.name} to {victim.url} at {step}")
        self.trainer.call("strike", victim.url, step, victim.server.pid, number)
        reports = [self.update(), self.update()]
        assert _state_of(victim) == ("T" if number == signal.SIGSTOP else "Z")
        assert sum(len(it.dropped) for it in reports) == 1, reports

    def _admit(self, node, held):
        """The node answers, and has one of the versions `held`, but not the current one."""
        assert wc.VLLM(node.url).version() in held
        await_that(functools.partial(self._is_waiting, node), f"{node.url} had joined")
        self._check_the_fleet()
        assert wc.VLLM(node.url).version() in held
        others = list(self.current)
        self.current.append(node)
        if not next(self._catches_up):
            self.update()
            self.seen["admissions by an update"] += 1
            return
        pauses = [it.pauses() for it in others]
        self.trainer.call("catch_up")
        self._check_the_fleet()
        assert [it.pauses() for it in others] == pauses
        self.seen["admissions by catch_up"] += 1

    def _is_waiting(self, node):
        status = self.trainer.status()[node.url]
        assert not status["is_fit"]
        return "waits for a version" in status["reason"]

    def _check_the_fleet(self):
        """The trainer calls fit exactly those that must be, and they prove it by a request."""
        expected = {it.url: self.committed for it in self.current}

        def are_all_fit():  # on a busy machine, a server may miss one question
            fit = self.fit()
            assert fit.items() <= expected.items()
            return fit == expected

        await_that(are_all_fit, f"these were fit: {expected}")
        for node in self.current:
            assert node.probe() == wc.VLLM(node.url).version() == self.committed


def _state_of(node):
    return Path(f"/proc/{node.server.pid}/stat").read_text().rpartition(")")[2].split()[0]


def faults_of(run):
    """In the seed's order. The trainer dies in the middle, so that both trainers meet some."""
    dice = run.dice
    kinds = [*dice.sample([run.kill, run.freeze, run.freeze], 3), run.kill, run.freeze, run.kill]
    steps = [
        "transfer",
        *dice.sample(BEFORE_THE_COMMIT, 2),
        *dice.sample(AFTER_THE_COMMIT, 2),
        None,
    ]
    in_transfer, *faults = itertools.starmap(functools.partial, zip(kinds, steps, strict=True))
    faults += [run.freeze_briefly, run.replace]
    dice.shuffle(faults)
    faults.insert(dice.randint(0, 2), in_transfer)  # which needs the first trainer's stream
    faults.insert(dice.randint(3, 5), run.kill_the_trainer)
    return faults


def test_no_request_and_no_status_names_a_wrong_version(tmp_path):
    seed = int(os.environ.get("WEIGHTCAST_TEST_SEED", "1"))
    with ThreadPoolExecutor(16) as pool:
        run = Run(seed, tmp_path, pool)
        try:
            run.begin()
            for fault in faults_of(run):
                for _ in range(run.dice.randint(1, 2)):
                    run.update()
                fault()
            while run.seen["updates"] < UPDATES:
                run.update()
        finally:
            run.end()
    run.checkpoints.judge(run.samples)

    seen, singles = run.seen, [it.versions.single for it in run.samples]
    seen["requests under one version"] = sum(it is not None for it in singles)
    seen["requests under several"] = sum(len(it.history) > 1 for it in run.samples)
    print(f"seed {seed}: {dict(seen)}")
    assert seen["updates"] == len(set(singles) - {None}) == UPDATES
    exactly = {"restarts": 3, "freezes": 3, "brief freezes": 1, "replacements": 1}
    exactly |= {"deaths of the trainer": 1, "admissions by an update": 4}
    exactly |= {"admissions by catch_up": 4}
    assert {name: seen[name] for name in exactly} == exactly
    at_least = {"async updates": 5, "requests under one version": 300}
    at_least |= {"requests under several": 10, "requests to a fit server": 200}
    at_least |= {"statuses with several fit servers": 100}
    assert all(seen[name] >= count for name, count in at_least.items()), seen
