"""`weightcast push`, into stand-ins for vLLM whose workers run the real Receiver."""

import contextlib
import functools
import json
import os
import shutil
import signal
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from folders import save
from ranks import free_port, in_threads, succeed, torchrun
from stand_in import StandIn, Toy, served, weights
from terminal import terminal

import weightcast as wc
from weightcast._push import _command, _launch, _servers, _terminal
from weightcast._push._arguments import parse_arguments
from weightcast._push._ranks import Ranks


@pytest.fixture
def push(capfd):
    """Runs the command in this process, and gives its status, output and errors."""
    return lambda *words: (_command.main(list(map(str, words))), *capfd.readouterr())


class Loaded(Toy):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        fused = self.module.gate_up
        fused.weight.data = fused.weight.data.t().contiguous()
        self.load(weights(1).items())
        self.process(fused)
        self.process(self.module.head)


@pytest.fixture
def fleet(tmp_path):
    """Two servers that hold version 1, which is in the folder of that name."""
    save(tmp_path / "1", weights(1))
    engines = [StandIn(size, Loaded) for size in (1, 2)]
    for engine in engines:
        engine.version = "1"
    with contextlib.ExitStack() as stack:
        yield engines, [stack.enter_context(served(it)) for it in engines]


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
    assert (
        f"{urls[1]} serves version {engines[0].version}, in place of version {result['version']}"
        in output
    )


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
        (weights(2) | {"up": weights(2)["up"] / 0}, {}, "an infinity in up"),
    ],
    ids=["shapes", "config", "lacking", "extra", "untied", "NaN", "infinity"],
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


@pytest.mark.parametrize(
    ("tensors", "config"),
    [(weights(2), {"sliding_window": 4}), (weights(2) | {"up": weights(2)["up"].log()}, {})],
    ids=["config", "NaN"],
)
def test_a_wrong_checkpoint_takes_no_server_over(push, fleet, tmp_path, tensors, config):
    engines, urls = fleet
    with wc.attach(wc.from_checkpoint(tmp_path / "1"), list(map(wc.VLLM, urls))) as owner:
        owner.update(1)
        assert push(save(tmp_path / "2", tensors, **config), *urls, "--take-over")[0] == 1
        assert all(it.is_fit for it in owner.status())
        assert owner.update(3).joined == []
        status, output, _ = push(save(tmp_path / "4", weights(4)), *urls, "--take-over", "--json")
    assert (status, serve(engines, 4, engines[0].version)) == (0, True)
    assert json.loads(output)["bytes"] == sum(it.nbytes for it in weights(4).values())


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


@pytest.mark.parametrize("route", ["/is_paused", "/server_info"])
def test_a_route_that_fails_is_not_taken_for_one_that_is_missing(push, tmp_path, route):
    engine, folder = StandIn(), save(tmp_path, weights(2) | {"mtp.fc": torch.ones(4)})
    engine.hooks[route] = lambda: 1 / 0
    others = {"/version": {"version": "0.32"}, "/model_info": {}}
    with served(lambda it, body: others[it] if it in others else engine(it, body)) as url:
        status, _, errors = push(folder, url)
    assert status == 1
    assert f"{route} answered 500" in errors


def test_a_label_that_any_server_reports_is_refused(push, fleet, second):
    engines, urls = fleet
    engines[1].version = "2"
    status, _, errors = push(second, *urls, "--label=2")
    assert status == 1
    assert f"{urls[1]} already reports version 2" in errors
    assert all(it.holds(weights(1)) for it in engines)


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
    advance, stages = _terminal.ByteCounts.advance, set()

    def interrupt_once(self, now, size):
        if now == stage and now not in stages:
            signal.raise_signal(number)
        stages.add(now)
        advance(self, now, size)

    monkeypatch.setattr(_terminal.ByteCounts, "advance", interrupt_once)
    status, _, errors = push(second, *urls, "--label=2", "--mode", mode)
    assert status == (128 + number if is_stopped else 0)
    assert serve(engines, 1 if is_stopped else 2)
    assert (f"{urls[0]} serves version 1" in errors) == is_stopped


@pytest.mark.parametrize("pauses", [False, True])
def test_a_signal_ends_a_join_unless_the_server_is_paused_for_it(push, second, monkeypatch, pauses):
    engine, detached, were_ended = StandIn(), threading.Event(), []
    monkeypatch.setattr(Toy, "facts", lambda _: {"in_session": False, "steps_together": pauses})

    def hang_in_the_join(order):
        action = json.loads(order)["action"]
        if action == "close":
            detached.set()
        if action == "join":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            were_ended.append(detached.wait(0.5 if pauses else 60))
        StandIn.hand_out(engine, order)

    engine.hand_out = hang_in_the_join
    with served(engine) as url:
        assert push(second, url)[0] == 128 + signal.SIGTERM
    assert (were_ended, engine.is_paused, engine.version) == ([not pauses], False, None)


@pytest.mark.parametrize(
    ("mode", "step"), [("in-place", "process"), ("staged", "process"), ("staged", "/pause")]
)
def test_a_failure_in_the_pause_says_what_each_server_does(push, fleet, second, mode, step):
    engines, urls = fleet

    def restart():
        engines[0].kill()
        engines[0].start()

    engines[0].hooks[step] = restart if step == "/pause" else lambda: 1 / 0
    status, _, errors = push(second, *urls, "--mode", mode)
    assert status == 1
    assert engines[1].is_paused == (step == "process")
    for engine, url in zip(engines, urls, strict=True):
        serving = " version 1" if engine.version == "1" else ", but has lost its version"
        assert f"{url} " + ("is paused" if engine.is_paused else f"serves{serving}") in errors
    engines[0].hooks.clear()
    assert push(second, *urls, "--label=2")[0] == 0
    assert serve(engines, 2)


@pytest.mark.parametrize(
    ("former", "label", "is_generating", "words"),
    [
        (None, "incomplete", None, "is paused"),  # SGLang 0.5.15 does not tell
        (None, "default", None, "no version, as before"),
        (1, "default", True, "has lost its version"),
    ],
)
def test_a_server_without_a_version_is_described_truly(
    monkeypatch, former, label, is_generating, words
):
    monkeypatch.setattr(_servers, "label_of", lambda *_: label)
    server = SimpleNamespace(name="it", _is_generating=lambda: is_generating)
    assert words in _servers.state_of(server, "", "sglang", former, None)


def test_a_failed_check_says_what_the_servers_serve(push, fleet, second):
    [engine, _], [url, _] = fleet
    engine.hooks["/wake_up"] = engine.models[0].module.norm.weight.data.zero_
    status, output, errors = push(second, url, "--label=2", "--check")
    assert (status, output) == (1, "")
    assert f"{url} serves version 2" in errors


def test_output_that_nobody_reads_fails_no_push(push, fleet, second, monkeypatch):
    [engine, _], [url, _] = fleet
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as output, monkeypatch.context() as patch:  # Closing flushes it.
        patch.setattr(sys, "stdout", output)
        patch.setattr(sys, "stderr", None)  # as after 2>&-
        assert push(second, url, "--label=2")[0] == 0
    assert serve([engine], 2)


def test_a_name_that_is_no_folder_gets_a_note_before_any_download(push, fleet, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    errors = push("runs/step-10", *fleet[1])[2]
    assert errors.startswith("weightcast: note: there is no folder runs/step-10, so it is taken")


def test_a_launchers_variables_get_a_note_before_any_wait(push, second, monkeypatch):
    launcher = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for name, value in launcher.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(wc.Options, "join_timeout", 0)
    monkeypatch.setattr(_launch, "_LEAVE_SECONDS", 0)
    with served(StandIn()) as url:
        note, error = push(second, url)[2].splitlines()
    assert "RANK and WORLD_SIZE make this rank 0 of 2" in note
    assert "ranks [1] were silent" in error


def test_a_terminal_gets_progress_bars(push, fleet, second, monkeypatch):
    advance, stages = _terminal.ByteCounts.advance, set()

    def advance_and_look(self, stage, size):
        advance(self, stage, size)
        if stage not in stages:
            stages.add(stage)
            screen.await_text(rf"weightcast push: {stage} +\d+%")

    monkeypatch.setattr(_terminal.ByteCounts, "advance", advance_and_look)
    with terminal() as screen:
        assert push(second, *fleet[1])[0] == 0
    assert (stages, screen.lines()) == ({"checking", "sending"}, [])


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


def test_two_ranks_push_together_and_print_once(fleet, second, capfd):
    engines, urls = fleet
    arguments = parse_arguments([str(second), *urls, "--label=2", "--json"])
    push, store = functools.partial(_command._push, arguments), dist.HashStore()
    in_threads(
        *(functools.partial(push, Ranks(store, it, 2), _terminal.Interrupts()) for it in (0, 1))
    )
    assert json.loads(capfd.readouterr().out)["bytes"] == sum(
        it.nbytes for it in weights(2).values()
    )
    assert serve(engines, 2)


def test_it_starts_ranks_of_its_own_and_notices_their_end(push, fleet, second, monkeypatch):
    python = second / "python"
    python.write_text('#!/bin/sh\necho "$RANK of $WORLD_SIZE at $MASTER_ADDR: $*"\nexit 3\n')
    python.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(python))
    status, output, errors = push(second, url := fleet[1][0], "--ranks=2")
    assert output == f"1 of 2 at 127.0.0.1: -P -m weightcast push {second} {url} --ranks=2\n"
    assert (status, errors) == (1, "weightcast: error: rank 1 has ended with status 3\n")


def test_the_binary_hands_the_command_to_python(tmp_path):
    (tmp_path / "python3").symlink_to(shutil.which("echo"))
    output = succeed([shutil.which("weightcast"), "push", "--json"], PATH=str(tmp_path))
    assert output == "-P -m weightcast push --json\n"


@pytest.mark.slow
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
    assert output.count(f"{urls[0]} serves version 2, in place of version 1") == 1
    assert serve(engines, 2)
