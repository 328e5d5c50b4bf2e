"""Uses what was installed as a user would: from another folder, with no path into the checkout."""

import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TINY_LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "vocab_size": 256,
    "dtype": "bfloat16",
}
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
JOB = """
import torch, weightcast as wc

assert "site-packages" in wc._core.__file__
store, _ = wc.host_store()
world = wc.join_trainer(store, engines=0)
sent, held = torch.arange(8.0), torch.zeros(8)
trainer = wc.Trainer(shards=[wc.Shard.whole("w", sent)])
rollout = wc.Rollout(parameters=[wc.Parameter.from_shards("w", [wc.Shard.whole("w", held)])])
with wc.Broadcaster(world, trainer, rollout) as both:
    both.update(1)
print(torch.equal(held, sent), torch.version.cuda is not None)
"""


def run(folder, *command, **changes):
    result = subprocess.run(
        command, cwd=folder, env=ENVIRONMENT | changes, capture_output=True, text=True, timeout=3000
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def check_command(folder, *weightcast, **changes):
    (folder / "config.json").write_text(json.dumps(TINY_LLAMA))
    job = ["--model", ".", "--trainer", "tp=2", "--rollout", "replicas=2", "--json"]
    forecast = json.loads(run(folder, *weightcast, "plan", *job, **changes))
    sync = [*weightcast, "sync", *job, "--random", "--check"]
    report = json.loads(run(folder, "mpirun", "-np", "4", *sync, **changes))
    assert (report["engines"], report["checked"]) == (2, True)
    assert report["bytes_received_max"] == forecast["bytes_received_max"] > 0
