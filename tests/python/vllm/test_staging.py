"""A real vLLM serves the old version until a staged update commits, and then equals a cold load."""

import ctypes
import os
import re
from pathlib import Path

import pytest
import test_draft
import test_lora
import test_quantised
import torch
from in_process import launch, launch_another, saved, scores, sending, tiny, train
from quantised_checkpoints import FORMATS
from test_architectures import TP, log_probabilities, workers
from test_guards import NORM, launch_sleeper
from without_kernels import remove_kernels

import weightcast as wc

FORKED = True


class Staged:
    """An attachment in staged mode. `before_pause` runs once the version has been staged."""

    def __init__(self, trainer, llm, staging="host", **options):
        self.routes, self.before_pause = [], None

        def answer(route, arguments):
            self.routes.append(route)
            if route == "/pause" and self.before_pause:
                action, self.before_pause = self.before_pause, None
                action()
            return wc.VLLM.answer(llm, route, arguments)

        options = wc.Options(mode="staged", timeout=60, **options)
        self.engines = wc.attach(trainer, [wc.VLLM(answer)], options=options, staging=staging)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.engines.close()

    def update(self, version, observe, **settings):
        """Gives the report. What `observe` sees must not change before the pause."""
        before, staged = observe(), []
        self.before_pause = lambda: staged.append(observe())
        report = self.engines.update(version, **settings)
        assert staged == [before]
        return report


def cold(folder, model):
    return scores(launch_another(saved(model, folder))).tolist()


def test_tied_embeddings_deltas_and_partial_updates(tmp_path):
    model = tiny("llama", dtype=torch.bfloat16, tie_word_embeddings=True)
    versions, expected = [], []
    for change in (train, lambda it: it.model.embed_tokens.weight.data[3:9, 5].add_(1)):
        change(model)
        versions.append({name: it.data.clone() for name, it in model.named_parameters()})
        expected.append(cold(tmp_path / str(len(expected)), model))
    model.model.norm.weight.data *= 2
    expected.append(cold(tmp_path / "2", model))
    llm = launch_another(saved(train(model), tmp_path / "initial"))

    def observe():
        return scores(llm).tolist()

    held = dict(versions[0])
    with Staged(sending(held), llm, delta=True) as job:
        job.update(0, observe)
        job.engines.check()
        assert observe() == expected[0]

        held.update(versions[1])
        assert job.update(1, observe).delta_buckets > 0
        assert observe() == expected[1] != expected[0]

        held.update({name: 2 * it for name, it in held.items()})
        job.update(2, observe, only=[NORM])
        assert observe() == expected[2] != expected[1]


def test_failures_and_sleeps_leave_the_old_version(tmp_path):
    model = tiny("llama", dtype=torch.bfloat16)
    llm = launch_sleeper(saved(model, tmp_path))
    original, held = scores(llm), {name: it.data.clone() for name, it in model.named_parameters()}
    first = dict(held)
    second = {name: it.data for name, it in train(model).named_parameters()}

    def refuse():
        raise RuntimeError("no luck")

    with Staged(sending(held), llm, staging="gpu") as job:
        job.engines.update(1)
        held.update(second)
        job.before_pause = refuse
        with pytest.raises(wc.EngineError, match="no luck"):
            job.engines.update(2)
        assert llm.get_weight_version() == "1"
        assert scores(llm).equal(original)

        job.before_pause = lambda: (llm.sleep(1), llm.wake_up())
        with pytest.raises(wc.EngineError, match="went to sleep"):
            job.engines.update(2)
        assert scores(llm).equal(original)
        job.engines.update(2)
        assert not scores(llm).equal(original)

        llm.sleep(2)
        with pytest.raises(wc.EngineError, match="asleep"):
            job.engines.update(3)
        llm.wake_up(["weights"])
        with pytest.raises(wc.EngineError, match=r"level-2 sleep.*full update"):
            job.engines.update(3, only=[NORM])
        held.update(first)
        job.engines.update(3, resume=False)
        job.engines.resume()
        assert scores(llm).equal(original)


def test_an_int8_server_stages_codes_and_scales(tmp_path):
    model, form = test_quantised.versions_of("llama", tmp_path), FORMATS["INT8"]
    expected = scores(test_quantised.start(tmp_path / "cold", model, form, model.first))
    llm = test_quantised.start(tmp_path / "hot", model, form, model.second)
    with Staged(sending(model.first), llm) as job:
        job.update(1, lambda: scores(llm).tolist())
        job.engines.check()
    assert scores(llm).equal(expected)


@pytest.mark.slow
def test_each_quantised_format_reaches_real_layers_as_its_checkpoint_would(tmp_path):
    loaded, model = remove_kernels(), test_quantised.versions_of("qwen3_moe", tmp_path)
    for name, form in FORMATS.items():
        llm = test_quantised.start(tmp_path / name / "cold", model, form, model.first)
        expected = test_quantised.bytes_by_name(llm, loaded)
        llm = test_quantised.start(tmp_path / name / "hot", model, form, model.second)
        with Staged(sending(model.first), llm) as job:
            job.engines.update(1)
            job.engines.check()
        wrong = test_quantised.differences(expected, test_quantised.bytes_by_name(llm, loaded))
        if name == "NVFP4A16":  # a cold load leaves these uninitialised, and never uses them
            wrong = [it for it in wrong if "input_global_scale" not in it]
        assert wrong == [], name


@pytest.mark.slow
def test_a_draft_model(tmp_path):
    draft = {"method": "eagle3", "num_speculative_tokens": 2, "parallel_drafting": True}
    test_draft.save_with_eagle3(tmp_path / "initial", seed=0)
    target, own = test_draft.save_with_eagle3(tmp_path / "trained", seed=1)
    expected = test_draft.cold(tmp_path / "trained", draft)
    llm = test_draft.start(tmp_path / "initial", draft)
    with Staged(sending(target | own), llm) as job:
        job.update(1, lambda: test_draft.behaviour(llm))
        job.engines.check()
    assert test_draft.behaviour(llm) == expected


@pytest.mark.slow
def test_an_adapter_alone(tmp_path):
    model = tiny("llama", dtype=torch.bfloat16)
    policy = test_lora.adapted(model)
    llm = launch(saved(model, tmp_path), **test_lora.LORA)

    def observe():
        return test_lora.uncached(llm, test_lora.request())

    with Staged(wc.from_lora(policy, dtype=torch.bfloat16), llm) as job:
        job.engines.update(1)
        first = observe()
        test_lora.train(policy)
        job.update(2, observe)
        job.engines.check()
        assert first != observe() == test_lora.uncached(llm, test_lora.cold(policy, tmp_path))


@pytest.mark.slow
def test_latent_attention_and_experts_on_two_workers(tmp_path):
    kind = "deepseek_v3"
    model = test_draft.save(tmp_path / "trained", kind, seed=1)
    with workers(tmp_path / "trained", kind, TP) as llm:
        expected = log_probabilities(llm, kind)
    test_draft.save(tmp_path / "initial", kind)
    with workers(tmp_path / "initial", kind, TP) as llm, Staged(wc.from_module(model), llm) as job:
        job.update(1, lambda: log_probabilities(llm, kind))
        job.engines.check()
        assert log_probabilities(llm, kind) == expected


def cover_meminfo(copy):
    """In a mount namespace of this process's own, /proc/meminfo shows what `copy` holds."""
    copy.write_text(Path("/proc/meminfo").read_text())
    user, group, bind = os.getuid(), os.getgid(), 4096
    os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNS)
    lines = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, line in lines.items():
        Path("/proc/self", name).write_text(line)
    assert ctypes.CDLL(None).mount(bytes(copy), b"/proc/meminfo", None, bind, None) == 0


@pytest.mark.slow
def test_too_little_memory_is_refused_before_the_pause(tmp_path):
    meminfo = tmp_path / "meminfo"
    cover_meminfo(meminfo)
    model = tiny("llama", dtype=torch.bfloat16, intermediate_size=4096)
    llm = launch(saved(model, tmp_path))
    original, roomy = scores(llm), meminfo.read_text()
    with Staged(wc.from_module(train(model)), llm) as job:
        meminfo.write_text(re.sub(r"MemAvailable: +\d+", "MemAvailable: 2048", roomy))
        job.routes.clear()
        reason = "needs 7 MiB of host memory to stage.*2 MiB are available on its host"
        with pytest.raises(wc.OutOfMemoryError, match=reason):
            job.engines.update(1)
        assert "/pause" not in job.routes
        assert scores(llm).equal(original)

        meminfo.write_text(roomy)
        job.engines.update(1)
        assert not scores(llm).equal(original)
