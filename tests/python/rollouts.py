"""Requests that run beside updates, on any engine, and the versions that their replies name."""

import contextlib
import dataclasses
import itertools
import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tokenizers import Tokenizer, models, pre_tokenizers

import weightcast as wc

# The longest outgrow a block of the prefix cache, so a cache that was not flushed would show.
PROMPTS = [random.Random(size).choices(range(3, 250), k=size) for size in (5, 33, 140, 150)]
PATIENCE = 240


@dataclasses.dataclass
class Sample:
    prompt: list
    steps: list = dataclasses.field(default_factory=list)  # each token, with its log-probability
    versions: wc.Versions = dataclasses.field(default_factory=lambda: wc.Versions(()))
    is_aborted: bool = True

    @property
    def history(self):
        return [span.version for span in self.versions.spans]

    def claims(self):
        """Yields each span's version, the tokens before it, and the steps that it claims."""
        done = 0
        for version, start, end in self.versions.spans:
            assert start == done
            context = self.prompt + [token for token, _ in self.steps[:start]]
            yield version, tuple(context), self.steps[start:end]
            done = end
        assert done == len(self.steps)


def claims_by_version(samples):
    """For each version, and each context, the lists of steps that are said to follow from them."""
    found = {}
    for sample in samples:
        for version, context, steps in sample.claims():
            found.setdefault(version, {}).setdefault(context, []).append(steps)
    return found


def save_tokenizer(folder):
    """Its words are "t0", "t1" and so on, and a chat is its first message."""
    words = Tokenizer(models.WordLevel({f"t{it}": it for it in range(300)}, unk_token="t0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    config |= {"chat_template": "{{ messages[0].content }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def chunks_of(http, route, body):
    """Yields a reply, or each chunk of it if it is streamed."""
    with http.stream("POST", route, json=body) as reply:
        assert reply.is_success, reply.read()
        if not body["stream"]:
            yield json.loads(reply.read())
            return
        yield from (json.loads(it[6:]) for it in reply.iter_lines() if it.startswith("data: {"))


def await_that(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain until {what}"
        time.sleep(0.01)


@contextlib.contextmanager
def steady_load(clients):
    """Calls each client again and again. Gives a list for each, which grows by its samples."""
    is_over = threading.Event()

    def repeat(client, samples):
        for prompt in itertools.takewhile(lambda _: not is_over.is_set(), itertools.cycle(PROMPTS)):
            samples += client(prompt, 24)

    found = [[] for _ in clients]
    with ThreadPoolExecutor(len(clients)) as pool:
        loops = [pool.submit(repeat, *pair) for pair in zip(clients, found, strict=True)]
        try:
            yield found
        finally:
            is_over.set()
            for loop in loops:
                loop.result()


def roll_back_under_one_request(pause, update, resume, stream, abort_all):
    """Runs versions 1, 2 and 1 under a request, and checks its spans. Gives all the samples.

    `stream(sample, tokens)` fills a sample as its tokens arrive, and returns it.
    """
    running, queued = Sample(PROMPTS[2]), Sample(PROMPTS[3])
    update(1)
    with ThreadPoolExecutor() as pool:
        # Only an awaited request is short. The others must outlast the updates on any machine.
        request = pool.submit(stream, running, 200 if pause == "wait" else 3900)
        await_that(lambda: running.steps, "the request had begun")
        update(2, resume=False)
        waiting = pool.submit(stream, queued, 24)
        time.sleep(0.5)
        assert not queued.steps
        resume()
        waiting.result()
        update(1)
        last = stream(Sample(PROMPTS[3]), 24)
        abort_all()
        request.result()
    assert (queued.versions.single, last.versions.single) == (2, 1)
    assert running.is_aborted == (pause != "wait")
    assert running.history == ([1, 2, 1] if pause == "keep" else [1])
    assert running.versions.first == running.versions.last == 1
    assert running.versions.single == (None if pause == "keep" else 1)
    return [running, queued, last]


def update_under_load(pause, update, clients):
    """Updates until every client has met a pause, and checks its spans. Gives all the samples."""

    def has_met_a_pause(samples):
        if pause == "wait":
            return len({it.versions.single for it in samples}) > 1
        return any(it.is_aborted if pause == "abort" else len(it.history) > 1 for it in samples)

    with steady_load(clients) as found:
        for count in itertools.count():
            if count >= 4 and all(map(has_met_a_pause, found)):
                break
            assert count < 40, "some client never had a request in flight"
            before = sum(map(len, found))
            await_that(lambda before=before: sum(map(len, found)) > before, "a request had ended")
            update(2 + count % 2)
    samples = list(itertools.chain(*found))
    assert all(None not in it.history for it in samples)
    assert pause == "keep" or all(len(it.history) <= 1 for it in samples)
    assert pause == "abort" or not any(it.is_aborted for it in samples)
    return samples
