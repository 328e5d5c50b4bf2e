"""A trainer in a process of its own, which a test drives, and may have die."""

import contextlib
import functools
import multiprocessing
import os
import signal
import threading

from remote_calls import hear, obey, tell
from rollouts import PATIENCE
from safetensors.torch import load_file

import weightcast as wc

# A stream is read no further ahead of the servers than this: 320 KiB, of the model's 1,070 KiB.
SMALL_BUFFERS = {"max_open_bytes": 256 << 10, "bucket_bytes": 32 << 10, "ring_slots": 2}


class RemoteTrainer:
    """Calls the methods of a `_Trainer` that is made from the same arguments."""

    def __init__(self, *arguments):
        forks = multiprocessing.get_context("forkserver")
        (self._calls, calls), (self._statuses, statuses) = forks.Pipe(), forks.Pipe()
        self._asking = threading.Lock()
        self.process = forks.Process(target=_run, args=(calls, statuses, arguments), daemon=True)
        self.process.start()
        calls.close()
        statuses.close()
        self.call("attach")

    def call(self, method, *arguments):
        """Raises EOFError if the trainer dies."""
        tell(self._calls, method, *arguments)
        return hear(self._calls, PATIENCE)

    def status(self):
        """By URL. It may be called during another call, and is empty once the trainer is dead."""
        with self._asking, contextlib.suppress(EOFError, ConnectionError):
            tell(self._statuses, "status")
            return hear(self._statuses, PATIENCE)
        return {}


def _run(calls, statuses, arguments):
    trainer = _Trainer(*arguments)
    threading.Thread(target=obey, args=(trainer, statuses), daemon=True).start()
    obey(trainer, calls)


class _Trainer:
    def __init__(self, folder, urls, pause, timeout, streams):
        self._weights = {name: it.clone() for name, it in _read(folder).items()}
        self._servers = {url: wc.VLLM(url) for url in urls}
        self._options = wc.Options(mode="staged", min_engines=1, timeout=timeout, **SMALL_BUFFERS)
        self._pause, self._streams, self._in_mid_transfer = pause, streams, []

    def attach(self):
        if self._streams:
            specs = [wc.TensorSpec(name, it.dtype, it.shape) for name, it in self._weights.items()]
            trainer = wc.from_stream(self._stream, manifest=specs)
        else:
            trainer = wc.Trainer(shards=[wc.Shard.whole(*it) for it in self._weights.items()])
        servers = list(self._servers.values())
        self._engines = wc.attach(trainer, servers, options=self._options, pause=self._pause)

    def status(self):
        urls = {id(server): url for url, server in self._servers.copy().items()}
        return {
            urls[id(it.server)]: {"is_fit": it.is_fit, "version": it.version, "reason": it.reason}
            for it in self._engines.status()
        }

    def update(self, version, folder, is_async):
        self._load(folder)
        if not is_async:
            return self._engines.update(version)
        pending = self._engines.update_async(version)
        pending.wait_source_free()
        for tensor in self._weights.values():  # as an optimiser would
            tensor += 1
        report = pending.result()
        self._load(folder)
        return report

    def catch_up(self):
        return self._engines.catch_up()

    def add(self, url):
        self._engines.add(self._servers.setdefault(url, wc.VLLM(url)))

    def remove(self, url):
        self._engines.remove(self._servers[url])

    def strike(self, url, step, group, number):
        """Sends a signal to a server's processes when the next update reaches this step on it."""
        server, send = self._servers[url], functools.partial(os.killpg, group, number)

        def struck(*arguments):
            delattr(server, step)
            send()
            return getattr(server, step)(*arguments)

        if step == "transfer":
            self._in_mid_transfer.append(lambda *_: send())
        else:
            setattr(server, step, struck)

    def die_in_the_next_transfer(self, last_words):
        """It writes how many bytes of how many it had handed over to that file."""

        def die(given, total):
            last_words.write_text(f"{given} {total}")
            os.kill(os.getpid(), signal.SIGKILL)

        self._in_mid_transfer.append(die)

    def _stream(self):
        given, total = 0, sum(it.nbytes for it in self._weights.values())
        for name, tensor in self._weights.items():
            if self._in_mid_transfer and given > 0.75 * total:
                self._in_mid_transfer.pop()(given, total)
            yield name, tensor
            given += tensor.nbytes

    def _load(self, folder):
        for name, tensor in _read(folder).items():
            self._weights[name].copy_(tensor)


def _read(folder):
    return load_file(folder / "model.safetensors")
