"""Each way to `pip install` the last commit, against each build of torch. Each compiles it all."""

import sys

import pytest
from installed import JOB, ROOT, check_command, run

PIP = ["-m", "pip", "--quiet"]


@pytest.mark.parametrize("route", ["wheel", "git", "editable"])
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
    elif route == "editable":
        run(tmp_path, "git", "clone", ROOT, "clone")
        run(tmp_path, python, *PIP, "install", *build[:-1], "-e", "clone", WEIGHTCAST_MPI="ON")
    else:
        run(tmp_path, python, *PIP, "install", *build, WEIGHTCAST_MPI="ON")

    check_command(tmp_path, tmp_path / "venv/bin/weightcast")
    assert "--revision" in run(tmp_path, tmp_path / "venv/bin/weightcast", "push", "--help")
    assert run(tmp_path, python, "-c", JOB).split() == ["True", str(source == "pypi")]
