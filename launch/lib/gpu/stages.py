"""Turns CTest's tests into jobs, and orders them. A test's name and labels decide its stage.

A test with RUN_SERIAL runs alone and without pytest-xdist. PROCESSORS is how many ranks a test
counts as, unless its name ends in .npN. REQUIRED_FILES names what it needs besides its command. A
fixture's setup runs during the build, so it cannot use what is built. A new C++ library must be
added to pack.yml and pack.py.
"""

import dataclasses
import importlib.util
import math
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from . import RefusalError, machine
from .build import Test
from .jobs import Job, Outcome

MAIN_JOB_ON_THE_HOST = "cli.main_job.host"
# A test goes to the first stage whose pattern is in its name. The number is the part of the
# command's time that one such test may take, so that a hang leaves time for the later stages.
STAGES = {
    "kernels": (r"kernels|^device\.gpu\.np1$", 1 / 6),
    "main-job": (r"main_job", 1 / 4),
    "benchmark": (r"^benchmarks\.", 1 / 4),
    "suites": (r"", 1.0),
}
LOGS = ["build", *STAGES, "sanitizer"]
PART_FOR_SILENCE = 1 / 5  # the suites run side by side, and each goes on while it prints
PART_FOR_A_SETUP = 1 / 3  # a fixture's setup runs beside the build

# Tests provoke failing CUDA calls on purpose, which the sanitizer would count as errors.
SANITIZER_FLAGS = ["--tool", "memcheck", "--report-api-errors", "no", "--error-exitcode", "99"]
MOST_PYTEST_WORKERS = 4
VARIABLES = {
    "NCCL_DEBUG": "WARN",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "OMP_NUM_THREADS": "2",
}
# The runner starts commands itself, and could pass a test wrongly if it ignored one of these.
UNSUPPORTED_PROPERTIES = {
    "DISABLED",
    "ENVIRONMENT_MODIFICATION",
    "FAIL_REGULAR_EXPRESSION",
    "PASS_REGULAR_EXPRESSION",
    "WILL_FAIL",
}


def stage_of(test: Test) -> str:
    return next(stage for stage, (pattern, _) in STAGES.items() if re.search(pattern, test.name))


def pytest_position(command: list[str]) -> int | None:
    pairs = range(len(command) - 1)
    return next((at for at in pairs if command[at : at + 2] == ["-m", "pytest"]), None)


def ranks_of(test: Test) -> int:
    named = re.search(r"\.np(\d+)$", test.name)
    return int(named[1]) if named else int(test.properties.get("PROCESSORS", 1))


def build_job(name: str, command: list[str], limit: float = math.inf) -> Job:
    return Job(name, "build", command, limit=limit)


def describe_machine(seconds: float) -> Job:
    """Beside the build, this also brings torch's libraries into the page cache."""
    script = Path(__file__).with_name("describe.py")
    return build_job("machine", [sys.executable, "-P", str(script)], seconds / 4)


@dataclass
class Planner:
    tests: list[Test]
    linked_files: list[Path]
    seconds: float
    ranks: int
    setups: dict[str, Job]  # by the name of their test

    def files_of(self, test: Test) -> list[Path]:
        words = [*test.command, *test.values("ENVIRONMENT"), *test.values("REQUIRED_FILES")]
        return [it for it in self.linked_files if any(word.endswith(str(it)) for word in words)]

    def setups_of(self, test: Test) -> list[Job]:
        required = set(test.values("FIXTURES_REQUIRED"))
        tests = [it for it in self.tests if required.intersection(it.values("FIXTURES_SETUP"))]
        for setup in tests:
            if setup.name not in self.setups:
                job = self.setups[setup.name] = self.job_for(setup, "suites")
                job.limit = min(job.limit, self.seconds * PART_FOR_A_SETUP)
                job.silence_limit = math.inf
        return [self.setups[setup.name] for setup in tests]

    def job_for(self, test: Test, stage: str) -> Job:
        job = Job(
            test.name,
            stage,
            list(test.command),
            Path(test.properties["WORKING_DIRECTORY"]),
            VARIABLES | dict(it.partition("=")[::2] for it in test.values("ENVIRONMENT")),
            ranks_of(test),
            min(test.properties.get("TIMEOUT") or math.inf, self.seconds * STAGES[stage][1]),
            self.seconds * PART_FOR_SILENCE if stage == "suites" else math.inf,
            self.setups_of(test),
            shown=stage == "benchmark",
        )
        alone = test.properties.get("RUN_SERIAL") or stage in ("main-job", "benchmark")
        if alone:
            job.ranks = self.ranks
            del job.variables["OMP_NUM_THREADS"]
        if (at := pytest_position(job.command)) is not None:
            runner = ["-P", str(Path(__file__).with_name("run_pytest.py"))]
            workers = min(MOST_PYTEST_WORKERS, self.ranks // 2 // ranks_of(test))
            if workers > 1 and not alone and importlib.util.find_spec("xdist"):
                runner += ["-p", "xdist.plugin", "-n", str(workers)]
                job.ranks = workers * ranks_of(test)
            job.command[at : at + 2] = runner

        if unsupported := UNSUPPORTED_PROPERTIES & test.properties.keys():
            raise RefusalError(
                f"{test.name} has the property {min(unsupported)}, which this command does not "
                "support. Let the test's own command do that work."
            )
        missing = [file.name for file in self.files_of(test) if not file.exists()]
        if missing or not test.command:
            job.rule_out(Outcome.NOT_BUILT, f"it lacks {' and '.join(missing) or 'its program'}")
        return job

    def sanitized(self, test: Test) -> Job:
        plain = self.job_for(test, "suites")
        job = dataclasses.replace(plain, name=f"sanitizer.{test.name}", log="sanitizer")
        sanitizer = machine.find_cuda_tool("compute-sanitizer")
        programs = [at for at, word in enumerate(job.command) if Path(word) in self.linked_files]
        if job.outcome is not Outcome.NOT_REACHED:
            return job
        if sanitizer is None:
            job.rule_out(Outcome.SKIPPED, "found no compute-sanitizer; add its folder to PATH")
        else:
            at = programs[0] if programs else 0  # after mpirun, so that it starts the rank itself
            job.command[at:at] = [sanitizer, *SANITIZER_FLAGS]
            # The sanitizer cannot see the ends of tensors within the blocks of torch's cache.
            job.variables["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        return job

    def on_the_gpu(self, name: str) -> list[list[Job]]:
        """Gives the jobs whose names contain `name`, in groups that run one after another."""
        groups: dict[str, list[Job]] = {stage: [] for stage in STAGES}
        sanitized = []
        for test in filter(lambda test: "gpu" in test.values("LABELS"), self.tests):
            stage = stage_of(test)
            if name in test.name:
                groups[stage].append(self.job_for(test, stage))
            one_rank = stage == "kernels" or (stage == "suites" and test.name.endswith(".np1"))
            if one_rank and name in f"sanitizer.{test.name}":
                sanitized.append(self.sanitized(test))
        # The narrow ones are short, and must not wait for a wide one whose every case hangs.
        groups["suites"].sort(key=lambda job: job.ranks)
        return [*groups.values(), sanitized]

    def on_the_host(self) -> list[list[Job]]:
        [test] = (test for test in self.tests if test.name == MAIN_JOB_ON_THE_HOST)
        return [[self.job_for(test, "main-job")]]
