"""Each way to `pip install` the last commit, against each build of torch. Each compiles it all."""

import sys

import pytest
from installed import ROOT, check_command, run

PIP = ["-m", "pip", "--quiet"]
JOB = """
import torch, weightcast as wc

assert "site-packages" in wc.__file__
store, _ = wc.host_store()
world = wc.join_trainer(store, engines=0)
sent, held = torch.arange(8.0), torch.zeros(8)
trainer = wc.Trainer(shards=[wc.Shard.whole("w", sent)])
rollout = wc.Rollout(parameters=[wc.Parameter.from_shards("w", [wc.Shard.whole("w", held)])])
with wc.Broadcaster(world, trainer, rollout) as both:
    both.update(1)
print(torch.equal(held, sent), torch.version.cuda is not None)
"""


@pytest.mark.parametrize("route", ["wheel", "git"])
@pytest.mark.parametrize("source", ["conda", "pypi"])
def test_route(tmp_path, source, route):
    shared = ["--system-site-packages"] if source == "conda" else []
    run(tmp_path, sys.executable, "-m", "venv", *shared, "venv")
    python = tmp_path / "venv/bin/python"
    run(
        tmp_path, python, *PIP, "install", "torch", "httpx", "tqdm", "scikit-build-core", "pybind11"
    )

    url = f"git+{ROOT.as_uri()}"
    build = ["--no-build-isolation", "--no-deps", "--no-cache-dir", url]
    if route == "wheel":
        run(tmp_path, python, *PIP, "wheel", *build, WEIGHTCAST_MPI="ON")
        run(tmp_path, python, *PIP, "install", *tmp_path.glob("weightcast-*.whl"))
    else:
        run(tmp_path, python, *PIP, "install", *build, WEIGHTCAST_MPI="ON")

    check_command(tmp_path, tmp_path / "venv/bin/weightcast")
    assert "--revision" in run(tmp_path, tmp_path / "venv/bin/weightcast", "push", "--help")
    assert run(tmp_path, python, "-c", JOB).split() == ["True", str(source == "pypi")]
