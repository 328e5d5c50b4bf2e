"""`weightcast push`, into stand-ins for vLLM whose workers run the real Receiver."""

import contextlib
import json
import os
import pty
import signal
import sys
import termios

import pytest
import torch
from folders import save
from ranks import succeed, torchrun
from stand_in import StandIn, served, weights

import weightcast as wc
from weightcast._push import _command, _terminal


@pytest.fixture
def push(capfd):
    """Runs the command in this process, and gives its status, output and errors."""
    return lambda *words: (_command.main(list(map(str, words))), *capfd.readouterr())


@pytest.fixture
def fleet(tmp_path, push):
    """Two servers that hold version 1."""
    engines = [StandIn(), StandIn(size=2)]
    with contextlib.ExitStack() as stack:
        urls = [stack.enter_context(served(it)) for it in engines]
        assert push(save(tmp_path / "1", weights(1)), *urls, "--label=1")[0] == 0
        for engine in engines:
            engine.log.clear()
        yield engines, urls


@pytest.fixture
def second(tmp_path):
    return save(tmp_path / "2", weights(2), files=2)


def serve(engines, seed, version=None):
    label = str(seed if version is None else version)
    return all(
        it.holds(weights(seed)) and (it.version, it.is_paused) == (label, False) for it in engines
    )


@pytest.mark.parametrize("flags", [[], ["--mode", "in-place", "--pause=abort", "--check"]], ids=str)
def test_it_swaps_and_rolls_back(push, fleet, second, flags):
    engines, urls = fleet
    status, output, errors = push(second, *urls, "--json", *flags)
    result = json.loads(output)
    assert (status, errors) == (0, "")
    assert serve(engines, 2, result["version"])
    assert (result["mode"], result["checked"]) == (
        ("in-place", True) if flags else ("staged", False)
    )
    assert {it.mode for it in engines} == {"abort" if flags else "keep"}
    assert result["bytes"] == sum(it.nbytes for it in weights(2).values())
    assert result["servers"] == [{"name": f"vLLM at {it}", "former_version": 1} for it in urls]

    status, output, _ = push(second.with_name("1"), *urls, *flags)
    assert status == 0
    assert int(engines[0].version) > result["version"]
    assert serve(engines, 1, engines[0].version)
    assert f"{urls[1]} serves version {engines[0].version}, after {result['version']}" in output


@pytest.mark.parametrize("head", ["absent", "equal"])
def test_a_tied_head_may_be_stored_or_not(push, fleet, tmp_path, head):
    engines, urls = fleet
    tensors = weights(2) | ({"head": weights(2)["embed"]} if head == "equal" else {})
    assert push(save(tmp_path / "2", tensors), *urls, "--label=2")[0] == 0
    assert serve(engines, 2)


def without(name):
    return {key: it for key, it in weights(2).items() if key != name}


@pytest.mark.parametrize(
    ("tensors", "config", "words"),
    [
        (weights(2, rows=16), {}, "gate"),
        (weights(2), {"sliding_window": 4}, "sliding_window"),
        (without("norm"), {}, "never writes norm.weight"),
        (weights(2) | {"bias": torch.ones(4)}, {}, "bias"),
        (weights(2) | {"head": torch.ones(6, 4)}, {}, "head"),
        (weights(2) | {"up": weights(2)["up"].log()}, {}, "a NaN in up"),
    ],
    ids=["shapes", "config", "lacking", "extra", "untied", "NaN"],
)
def test_a_wrong_checkpoint_pauses_no_server(push, fleet, tmp_path, tensors, config, words):
    engines, urls = fleet
    folder = save(tmp_path / "2", tensors, **config)
    status, output, errors = push(folder, *urls, "--mode=in-place")  # which has no second copy
    assert (status, output) == (1, "")
    [error] = [it for it in errors.splitlines() if it.startswith("weightcast: error: ")]
    assert words in error
    assert serve(engines, 1)
    assert not any("/pause" in it.log for it in engines)


def test_flags_allow_what_is_meant(push, tmp_path):
    engine = StandIn()
    folder = save(tmp_path, weights(2) | {"bias": torch.ones(4)}, sliding_window=4)
    flags = ["--ignore", "b*s,other", "--frozen=norm*", "--config-differences=sliding_window"]
    with served(engine) as url:
        assert push(folder, *flags, url)[0] == 0
    assert engine.holds(weights(2) | {"norm": torch.zeros(4)})


@pytest.mark.parametrize("method", ["mtp", "ngram"])
def test_drafts_are_sent_only_to_a_fleet_that_runs_them(push, tmp_path, method):
    engine, config = StandIn(), f"speculative_config=SpeculativeConfig(method='{method}', model=x)"
    folder = save(tmp_path, weights(2) | {"mtp.fc": torch.ones(4)})

    def answer(route, arguments):
        return {"vllm_config": config} if route == "/server_info" else engine(route, arguments)

    with served(answer) as url:
        status, _, errors = push(folder, url)
    # The stand-in has no draft after all, so an offer of one shows as a refusal.
    assert (status, "no engine wants: mtp.fc" in errors) == (
        (1, True) if method == "mtp" else (0, False)
    )


def test_a_server_is_taken_from_a_live_trainer_only_if_asked(push, fleet, second):
    engines, urls = fleet
    with wc.attach(wc.from_checkpoint(second.with_name("1")), [wc.VLLM(urls[1])]) as attachment:
        status, _, errors = push(second, *urls, "--label=2")
        assert status == 1
        assert urls[1] in errors
        assert "another trainer" in errors
        attachment.update(1)
        assert serve(engines, 1)
        assert push(second, *urls, "--label=2", "--take-over")[0] == 0
    assert serve(engines, 2)


@pytest.mark.parametrize(
    ("number", "mode", "stage", "is_stopped"),
    [
        (signal.SIGINT, "staged", "sending", True),
        (signal.SIGTERM, "in-place", "checking", True),
        (signal.SIGINT, "in-place", "sending", False),
    ],
)
def test_an_interrupt_leaves_the_servers_serving(
    push, fleet, second, monkeypatch, mode, stage, is_stopped, number
):
    engines, urls = fleet
    advance, stages = _terminal.Bars.advance, set()

    def interrupt_once(self, now, size):
        if now == stage and now not in stages:
            signal.raise_signal(number)
        stages.add(now)
        advance(self, now, size)

    monkeypatch.setattr(_terminal.Bars, "advance", interrupt_once)
    status, _, errors = push(second, *urls, "--label=2", "--mode", mode)
    assert status == (128 + number if is_stopped else 0)
    assert serve(engines, 1 if is_stopped else 2)
    assert (f"{urls[0]} serves version 1" in errors) == is_stopped


def test_a_failure_in_place_says_that_servers_are_paused(push, fleet, second):
    engines, urls = fleet
    engines[0].hooks["process"] = lambda: 1 / 0
    status, _, errors = push(second, *urls, "--mode=in-place")
    assert status == 1
    assert all(f"{url} is paused; push again" in errors for url in urls)
    engines[0].hooks.clear()
    assert push(second, *urls, "--label=2")[0] == 0
    assert serve(engines, 2)


def test_a_terminal_gets_progress_bars(push, fleet, second, monkeypatch):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with os.fdopen(screen, "rb", buffering=0) as shown, os.fdopen(terminal, "w") as errors:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", errors)
            assert push(second, *fleet[1])[0] == 0
        print("the end", file=errors, flush=True)
        text = b""
        while b"the end" not in text:
            text += shown.read(4096)
    assert b"checking:" in text
    assert b"sending:" in text


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ([], "required: URL"),
        (["host:8000"], "neither a URL"),
        (["{url}", "{url}/"], "twice"),
        (["{url}/v1"], "neither vLLM nor SGLang"),
        (["{url}", "--label=latest"], "--label"),
        (["{url}", "--timeout=nan"], "--timeout"),
    ],
)
def test_a_wrong_command_line_gives_one_message(push, second, words, error):
    with served(StandIn()) as url:
        status, output, errors = push(second, *(it.format(url=url) for it in words))
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert errors.startswith("weightcast: error: ")
    assert error in errors


def test_the_binary_pushes_with_ranks_of_its_own(fleet, second):
    engines, urls = fleet
    assert "push" in succeed(["weightcast", "--help"])
    output = succeed(["weightcast", "push", second, *urls, "--ranks=2", "--label=2", "--json"])
    assert json.loads(output)["bytes"] == sum(it.nbytes for it in weights(2).values())
    assert serve(engines, 2)


@pytest.mark.slow
def test_it_runs_under_torchrun(fleet, second):
    engines, urls = fleet
    output = torchrun(2, "-m", "weightcast", "push", second, *urls, "--label=2")
    assert output.count(f"{urls[0]} serves version 2, after 1") == 1
    assert serve(engines, 2)
