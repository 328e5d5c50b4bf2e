"""launch/test-gpu --pack and --offline on a toy project, and CMake's check of the toolkit."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from gpu_toy import ROOT, Toy

STEPS = dict.fromkeys(["configure", "build", "machine"], "passed")
# Starts a process in a session of its own, which outlives its parent and ignores SIGTERM.
ESCAPE = """
(setsid sh -c 'trap "" TERM; echo $$ >"$HOME/pid.part"; mv "$HOME/pid.part" "$HOME/pid"
  exec sleep 300' &)
until [ -f "$HOME/pid" ]; do sleep 0.05; done
"""
HANG = f'{ESCAPE}\necho "[ RUN      ] Suite.Stuck"\nexec sleep 300\n'
HANGING = "gpu_test(kernels.hang sh ${PROJECT_SOURCE_DIR}/hang.sh)\n"


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    packer = Toy(tmp_path_factory.mktemp("packer"))
    result = packer.run("--pack")
    assert result.returncode == 0, result.stderr
    return packer.root / ".offline"


@pytest.fixture
def toy(tmp_path, pack):
    """The pack has travelled without its files' modes."""
    toy = Toy(tmp_path)
    shutil.copytree(pack, toy.root / ".offline", copy_function=shutil.copyfile)
    toy.write("script(only true)")
    return toy


def escaped_process_lives(toy):
    return Path("/proc", (toy.home / "pid").read_text().strip()).exists()


def wait_until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_stages_run_in_order_on_a_build_for_this_gpu(toy):
    toy.write(
        """
        foreach(name other benchmarks.gpu cli.main_job.gpu a.kernels)
          script(${name} "echo ${name} >>order && echo figures of $NCCL_DEBUG $OWN")
        endforeach()
        set_tests_properties(benchmarks.gpu PROPERTIES ENVIRONMENT OWN=a=b)
        add_test(NAME setup COMMAND touch fixture)
        set_tests_properties(setup PROPERTIES FIXTURES_SETUP files)
        set_tests_properties(other PROPERTIES FIXTURES_REQUIRED files COST 100)
        add_test(NAME needs_no_gpu COMMAND false)
        """
    )
    result = toy.offline()
    assert result.returncode == 0, result.stdout + result.stderr
    order = ["a.kernels", "cli.main_job.gpu", "benchmarks.gpu", "other"]
    assert list(toy.results()) == [*STEPS, "setup", *order, "sanitizer.a.kernels"]
    build = toy.root / "build-offline"
    assert (build / "order").read_text().split() == order
    assert (build / "architectures").read_text() == "89-real"
    assert "| figures of WARN a=b\n" in toy.log("benchmark")
    assert "figures of WARN a=b" in result.stdout
    assert len(list(toy.out.rglob("*"))) == 7  # some machines give back no more than eight files
    packed = {path.name for path in (build / "prefix/lib").iterdir()}
    assert packed == {"libgtest.so", "libsodium.so", "libzstd.so"}


def test_only_a_test_that_ran_in_full_has_passed(toy):
    toy.write(
        """
        script(kernels.fails "echo a.cpp:1: Failure && echo the cause && seq 50 && exit 3")
        script(crashes "kill -SEGV $$")
        script(skips "echo '[  SKIPPED ] A.b (0 ms)'")
        script(disables "echo '  YOU HAVE 1 DISABLED TEST'")
        script(is_empty "echo '[==========] Running 0 tests from 0 test suites.'")
        script(exits_early "echo '[ RUN      ] A.b'")
        gpu_test(has_no_program no-such-program)
        add_test(NAME setup COMMAND false)
        set_tests_properties(setup PROPERTIES FIXTURES_SETUP files)
        script(lacks_its_fixture true)
        set_tests_properties(lacks_its_fixture PROPERTIES FIXTURES_REQUIRED files)
        foreach(name marked absent good bad)
          cases(${name})
        endforeach()
        """,
        test_marked_py="import pytest\ndef test_a(): pass\ndef test_b(): pytest.xfail()",
        test_absent_py="import pytest\npytest.importorskip('no_such_module')",
        test_good_py="def test_a(): pass\ndef test_b(): pass",
        test_bad_py="import os\ndef test_a(): assert 41 == 42\ndef test_b(): os._exit(1)",
    )
    result = toy.offline(FINDINGS="99")
    assert result.returncode == 1
    failed = "kernels.fails crashes exits_early setup absent bad sanitizer.kernels.fails"
    assert toy.results() == {
        **STEPS,
        **dict.fromkeys(failed.split(), "FAILED"),
        **dict.fromkeys(["skips", "disables", "is_empty", "marked"], "SKIPPED"),
        "has_no_program": "NOT BUILT",
        "lacks_its_fixture": "NOT REACHED",
        "good": "passed",
    }
    assert "the cause" in result.stdout
    assert "good: passed (2 passed)" in result.stdout
    assert "assert 41 == 42" in toy.log("suites")  # although pytest never reached its summary
    assert "13 of 17 steps did not pass" in result.stderr


def test_a_property_that_would_change_a_verdict_is_refused_even_without_a_gpu(toy):
    toy.write("script(a true)\nset_tests_properties(a PROPERTIES WILL_FAIL ON)")
    result = toy.offline(GPU="")
    assert (result.returncode, "a has the property WILL_FAIL" in result.stderr) == (1, True)


def test_a_skip_alone_fails_the_command(toy):
    toy.write("""script(skips "echo '[  SKIPPED ] A.b (0 ms)'")""")
    assert toy.offline().returncode == 1
    assert toy.results() == STEPS | {"skips": "SKIPPED"}


def test_what_compiles_still_runs_and_an_old_program_does_not(toy):
    tests, good = "enable_language(CXX)\nprogram(device)\nprogram(other)", "int main() {}"
    toy.write(tests, device_cpp=good, other_cpp=good)
    assert toy.offline().returncode == 0
    assert f"99 {toy.root}/build-offline/device\n" in toy.log("sanitizer")
    toy.write(tests, device_cpp="not C++", other_cpp=f"{good}\n")
    assert toy.offline().returncode == 1
    assert toy.results() == STEPS | {
        "build": "FAILED",
        "device.gpu.np1": "NOT BUILT",
        "other.gpu.np1": "passed",
        "sanitizer.device.gpu.np1": "NOT BUILT",
        "sanitizer.other.gpu.np1": "passed",
    }


def test_a_hang_is_cut_off_with_all_its_processes_and_the_rest_runs(toy):
    timed = "set_tests_properties(kernels.hang PROPERTIES TIMEOUT 2)\nscript(later true)"
    toy.write(HANGING + timed, hang_sh=HANG)
    result = toy.offline()
    assert result.returncode == 1
    assert "CUT OFF (it ran past its 2 s; ended in Suite.Stuck)" in result.stdout
    assert toy.results()["later"] == "passed"
    assert not escaped_process_lives(toy)


def test_a_test_that_passes_leaves_no_process_either(toy):
    toy.write("gpu_test(leaks sh ${PROJECT_SOURCE_DIR}/leak.sh)", leak_sh=ESCAPE)
    assert toy.offline().returncode == 0
    assert not escaped_process_lives(toy)


def test_hangs_get_a_part_of_the_time_and_the_command_ends_within_it(toy):
    toy.write(
        """
        script(a.kernels "sleep 300")
        foreach(name chatters waits)
          gpu_test(${name} sh ${PROJECT_SOURCE_DIR}/chatter.sh)
          set_tests_properties(${name} PROPERTIES RUN_SERIAL ON)
        endforeach()
        script(silent "sleep 300")
        """,
        chatter_sh='yes "$(seq -s x 200)" | head -c 20000000; while sleep 0.2; do echo more; done',
    )
    start = time.monotonic()
    result = toy.offline("--minutes", "0.5")
    assert time.monotonic() - start < 30
    assert result.returncode == 1
    assert "a.kernels: CUT OFF (it ran past its 5 s)" in result.stdout
    assert "silent: CUT OFF (it printed nothing for 6 s)" in result.stdout
    assert "chatters: CUT OFF (the command's time was up)" in result.stdout
    assert toy.results()["waits"] == "NOT REACHED"
    assert len(toy.log("suites")) < 3 << 20


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_command_that_is_ended_leaves_its_logs_and_no_process(toy, number):
    toy.write(HANGING + "script(later true)", hang_sh=HANG)
    with toy.start("--offline", "--out", "out") as process:
        try:
            wait_until(lambda: (toy.out / "kernels.log").exists() and "Stuck" in toy.log("kernels"))
            assert "another launch/test-gpu" in toy.offline().stderr
        finally:
            process.send_signal(number)
    assert process.returncode != 0
    assert (toy.results()["kernels.hang"], toy.results()["later"]) == ("CUT OFF", "NOT REACHED")
    wait_until(lambda: not escaped_process_lives(toy))


@pytest.mark.parametrize(("gibibytes", "workers"), [(79, 4), (40, 2), (8, None)])
def test_pytest_gets_the_workers_that_the_gpus_memory_allows(toy, gibibytes, workers):
    site = toy.home / "site"
    (site / "sitecustomize.py").write_text("import os\nos.sched_getaffinity = lambda _: range(16)")
    (site / "xdist.py").touch()
    toy.write(
        """
        foreach(name wide alone)
          gpu_test(${name} echo -m pytest ${name})
        endforeach()
        set_tests_properties(wide PROPERTIES PROCESSORS 3)
        set_tests_properties(alone PROPERTIES RUN_SERIAL ON)
        """
    )
    assert toy.offline(GPU=f"9.0, {gibibytes << 10}").returncode == 0
    flags = f" -p xdist.plugin -n {workers}" if workers else ""
    assert f"run_pytest.py{flags} wide\n" in toy.log("suites")
    assert "run_pytest.py alone\n" in toy.log("suites")


def test_a_name_is_plain_text_and_must_match(toy):
    toy.write("script(a.b true)\nscript(axb false)")
    refused = toy.offline("a.*")
    assert (refused.returncode, "no GPU test has 'a.*'" in refused.stderr) == (1, True)
    assert not (toy.root / "build-offline/built").exists()
    assert toy.offline("a.b").returncode == 0
    assert toy.results() == STEPS | {"a.b": "passed"}


def test_sources_from_a_clock_that_is_ahead_build(toy):
    os.utime(toy.root / "CMakeLists.txt", (time.time() + 86400,) * 2)
    assert toy.offline().returncode == 0


def test_without_a_gpu_it_builds_and_runs_the_main_job_on_the_host(toy):
    result = toy.offline(GPU="No devices were found")
    assert result.returncode == 1
    assert toy.results() == dict.fromkeys(["configure", "build", "cli.main_job.host"], "passed")
    assert (toy.root / "build-offline/built").exists()
    assert "there is no GPU: nvidia-smi says 'No devices" in result.stderr.splitlines()[-1]


def test_with_a_network_the_same_runner_works_in_an_environment_of_its_own(toy):
    shutil.rmtree(toy.root / ".offline")
    shutil.copy(ROOT / "environment.yml", toy.root)
    toy.write("script(a.good true)\nscript(b.bad false)")
    result = toy.run("--out", "out", "good")
    assert result.returncode == 0, result.stdout + result.stderr
    assert toy.results() == dict.fromkeys(["build", "machine", "a.good"], "passed")
    assert ".env-gpu/bin/python" in toy.log("build")

    broken = "add_custom_target(broken COMMAND false)\nadd_dependencies(gpu_tests broken)"
    toy.write(f"script(a.good true)\n{broken}")
    assert toy.run("--out", "out").returncode == 1
    assert toy.results() == {"build": "FAILED", "machine": "passed", "a.good": "passed"}


def test_a_failed_configuration_runs_nothing(toy):
    toy.write('message(FATAL_ERROR "the cause")')
    assert toy.offline().returncode == 1
    assert toy.results() == {"configure": "FAILED"}
    assert "the cause" in toy.log("build")


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, ".offline is missing"),
        (lambda it: (it / "openmpi.whl").unlink(), "is incomplete: it lacks openmpi.whl"),
        (lambda it: (it / "manifest.json").unlink(), "is incomplete: it lacks manifest.json"),
        (lambda it: os.truncate(it / "manifest.json", 9), "manifest.json cannot be read"),
        (lambda it: os.truncate(it / "libraries.tar.gz", 9), "is wrong for libraries.tar.gz"),
        (lambda it: edit_manifest(it, processor="vax"), "was packed on vax"),
        (lambda it: (it / "../launch/lib/gpu/pack.yml").write_text(""), "another version"),
    ],
)
def test_a_faulty_pack_is_named(toy, damage, cause):
    damage(toy.root / ".offline")
    result = toy.offline()
    assert result.returncode == 1
    assert cause in result.stderr
    assert "Run launch/test-gpu --pack" in result.stderr


def test_a_library_too_new_for_the_target_is_not_packed(toy):
    result = toy.run("--pack", SYMBOL="CXXABI_1.3.15")
    assert (result.returncode, "needs CXXABI_1.3.15" in result.stderr) == (1, True)
    assert "is incomplete" in toy.offline().stderr


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"NVCC": "12.9"}, "is of CUDA 12.9, but torch 2.11 was built for CUDA 13.0"),
        ({"CUDA": "12.8"}, "is of CUDA 13.1, but torch 2.11 was built for CUDA 12.8"),
        ({"CUDA": ""}, "has no CUDA"),
        ({"CUDACXX": "no-such-nvcc"}, "found no no-such-nvcc"),
    ],
)
def test_a_toolkit_that_is_not_torchs_is_refused_before_any_work(toy, variables, cause):
    result = toy.offline(**variables)
    assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
    assert not (toy.root / "build-offline").exists()


@pytest.mark.parametrize(
    "arguments", ["--pack a", "--pack --offline", "a b", "--out", "--of", "--offline --minutes 0"]
)
def test_wrong_arguments_get_the_usage(toy, arguments):
    result = toy.run(*arguments.split())
    assert (result.returncode, "usage" in result.stderr.lower()) == (2, True)


@pytest.mark.parametrize("wheel", ["ON", "OFF"])
@pytest.mark.parametrize(("release", "refused"), [("12.9", True), ("13.1", False)])
def test_cmake_compares_the_toolkit_with_torch(toy, wheel, release, refused):
    torch = toy.home / "torch"
    files = {
        "share/cmake/Torch/TorchConfig.cmake": 'message(FATAL_ERROR "it demands cuBLAS")',
        "share/cmake/Torch/TorchConfigVersion.cmake": "set(PACKAGE_VERSION 2.11.0)",
        "lib/libtorch_cuda.so": "",
        "lib/libc10_cuda.so": "\0libc10.so\0libcudart.so.13\0",
    }
    for path, text in files.items():
        (torch / path).parent.mkdir(parents=True, exist_ok=True)
        (torch / path).write_text(text)
    toy.write("".join(f'include("{ROOT}/cmake/{it}.cmake")\n' for it in ["torch_targets", "cuda"]))
    # Where the versions agree, the search for NCCL comes next, and here it must end the attempt.
    settings = [f"-DCMAKE_PREFIX_PATH={torch}/share/cmake", f"-DSKBUILD={wheel}"]
    settings += ["-DWEIGHTCAST_CUDA=AUTO", "-DNCCL_INCLUDE_DIR=", "-G", "Ninja"]
    result = subprocess.run(
        ["cmake", "-S", toy.root, "-B", toy.home / "build", *settings],
        env=toy.variables | {"NVCC": release},
        capture_output=True,
        text=True,
    )
    assert (result.returncode != 0) == refused, result.stderr
    cause = "is of CUDA 12, but torch was built for CUDA 13"
    assert (cause in " ".join(result.stderr.split())) == refused
