"""The benchmark on a tiny model, with the weightcast on PATH. Nothing here judges a time."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARK = Path(__file__).resolve().parents[2] / "launch/lib/benchmark.py"
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
}
SHARD_MIB = 1.6  # half of 2 * (2 * 1024 * 256 + 2 * 256 * (768 + 1536)) bytes, and the norms


@pytest.fixture
def benchmark(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))

    def run(*flags):
        command = [sys.executable, BENCHMARK, "--model", tmp_path, "--steps", "2", *flags]
        return subprocess.run(command, capture_output=True, text=True, timeout=240)

    return run


def test_every_row_is_measured_over_the_links(benchmark):
    result = benchmark("--bucket-size", "256KiB")
    assert result.returncode == 0, result.stderr
    assert f"shard is {SHARD_MIB} MiB" in result.stdout
    rows = {words[0]: words[1:] for words in map(str.split, result.stdout.splitlines()) if words}
    for name in ("stream", "relay", "broadcast", "in-place", "staged"):
        ratio, *_, received = rows[name]
        assert float(ratio) > 0
        assert float(received) >= SHARD_MIB


@pytest.mark.parametrize(("row", "run"), [("relay", "relay"), ("pause", "staged")])
def test_wrong_weights_fail_the_benchmark(benchmark, tmp_path, monkeypatch, row, run):
    wrapper = tmp_path / "weightcast"
    wrapper.write_text(
        f'#!/bin/sh\ncase "$*" in *" {run} "*) set -- "$@" --seed 12345 ;; esac\n'
        f'exec "{shutil.which("weightcast")}" "$@"\n'
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    result = benchmark("--row", row)
    assert result.returncode == 1
    assert f"after the {run} run" in result.stderr
    assert "differs from the reference" in result.stderr
