"""The manual's Python samples and its links. The build compiles its C++ samples."""

import ast
import inspect
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import ranks
import torch
import transformers
from samples import PAGES, samples

import weightcast as wc

# What the samples mean by these variables.
CLASSES = {
    "broadcaster": wc.Broadcaster,
    "engines": wc.Attachment,
    "pending": wc.PendingUpdate,
    "trainer": wc.Broadcaster,
}


def check_call(call):
    """Raises unless the package has what is called, and that takes these arguments."""
    first, *rest = ast.unparse(call.func).split(".")
    if first not in {"wc", *CLASSES} or not all(map(str.isidentifier, rest)):
        return
    callee = CLASSES.get(first, wc)
    for name in rest:
        callee = getattr(callee, name)
    if not inspect.isbuiltin(callee):  # which has no signature
        arguments = [None] * (first in CLASSES) + call.args
        inspect.signature(callee).bind(*arguments, **{it.arg: 0 for it in call.keywords if it.arg})


def check_calls(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Call):
            check_call(node)


@pytest.mark.parametrize(
    "code", [pytest.param(code, id=f"{page.name}:{line}") for page, line, code in samples("python")]
)
def test_a_sample_calls_the_package_as_it_is(code):
    check_calls(code)


@pytest.mark.parametrize("code", ["wc.gone()", "wc.from_module()", "trainer.update(1, ['a'])"])
def test_a_stale_sample_would_fail(code):
    with pytest.raises((AttributeError, TypeError)):
        check_calls(code)


def sample_with(words):
    [code] = [
        code for page, _, code in samples("python") if page.name == "python.md" and words in code
    ]
    return code


def test_the_first_python_sample_runs():
    port = ranks.free_port()
    halves = sample_with("# An engine").replace("29600", str(port)).split("# An engine")
    source, target, served = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), threading.Event()
    trainer = {"model": source, "steps": 3, "train": lambda: source.weight.data.add_(1)}

    def decode_one_token(version):
        if version == 2:
            assert torch.equal(target.weight, source.weight)
            engine["running"] = False
            served.set()

    engine = {"wc": wc, "model": target, "running": True, "decode_one_token": decode_one_token}
    with ThreadPoolExecutor() as threads:
        list(threads.map(exec, halves, [trainer, engine]))
    assert served.is_set()


def test_the_family_and_the_layout_run(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 64}
    config = transformers.ArceeConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    config.save_pretrained(tmp_path)
    scope = {"wc": wc, "folder": tmp_path, "sizes": wc.RolloutSizes(), "rank": 0}
    exec(sample_with("def arcee"), scope)
    expected = transformers.ArceeForCausalLM(config).state_dict()
    assert {it.name: it.shape for it in scope["model"].tensors()} == {
        name: tensor.shape for name, tensor in expected.items()
    }

    exec(sample_with("class SwappedHalves"), scope)
    [down] = [it for it in scope["parameters"] if "down_proj" in it.name]
    weight = torch.randn_like(down.runtime[0])
    down.layout.post_process(down, [weight])
    assert torch.equal(down.runtime[0], torch.cat([weight[8:], weight[:8]]))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)
