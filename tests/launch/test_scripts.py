"""The launch scripts, copied into a toy project, with test doubles for micromamba and pip."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

LAUNCH = Path(__file__).resolve().parents[2] / "launch"

# Makes the folder named after --prefix, and counts its calls.
MICROMAMBA_DOUBLE = """#!/bin/sh
while [ "$1" != --prefix ]; do shift; done
echo installing
cat >/dev/null
echo "$2" >>"$HOME/installs"
mkdir -p "$2/bin" "$2/conda-meta"
cp "$HOME/python" "$2/bin"
touch "$2/conda-meta/tool-${TOOL_VERSION:-1}.json"
exit "${INSTALL_STATUS:-0}"
"""

# Makes a virtual environment, or notes the requirements that pip was to install.
PYTHON_DOUBLE = """#!/bin/sh
for last; do :; done
case $3 in
  venv) install -D "$0" "$last/bin/python" ;;
  pip) cat "$last" >>"$HOME/required" && exit "${PIP_STATUS:-0}" ;;
esac
"""

PROJECT = {
    "environment.yml": "dependencies: [tool]\n",
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.25)
        project(toy NONE)
        file(WRITE ${PROJECT_BINARY_DIR}/flags "$ENV{CXXFLAGS}|${WEIGHTCAST_CUDA}")
        add_subdirectory(src)
        add_subdirectory(examples)
        enable_testing()
        add_test(NAME "a.b[2]" COMMAND true)
        add_test(NAME axb2 COMMAND true)
        add_test(NAME sweep COMMAND true)
        set_tests_properties(sweep PROPERTIES LABELS thorough)
        add_test(NAME broken COMMAND false)
        set_tests_properties(broken PROPERTIES LABELS slow)
        foreach(name piped scripted)
          add_test(NAME ${name} COMMAND test -f ${PROJECT_SOURCE_DIR}/.env-${name}/.made-from)
          set_tests_properties(${name} PROPERTIES LABELS "slow;env-${name}")
        endforeach()
    """,
    "tests/python/piped/requirements.txt": "one\n",
    "tests/python/scripted/prepare.sh": 'make_environment .env-scripted "$root/environment.yml"\n',
    "src/CMakeLists.txt": """
        add_custom_command(OUTPUT ../bin/greet DEPENDS greet
          COMMAND install -D ${CMAKE_CURRENT_SOURCE_DIR}/greet ../bin/greet VERBATIM)
        add_custom_target(program ALL DEPENDS ../bin/greet)
    """,
    "src/greet": "#!/bin/sh\necho hello\n",
    "examples/CMakeLists.txt": """
        add_custom_target(rl_loop
          COMMAND install -D ${CMAKE_CURRENT_SOURCE_DIR}/loop ../bin/rl_loop VERBATIM)
    """,
    "examples/loop": '#!/bin/sh\necho "$1|$2"\nexit "${LOOP_STATUS:-0}"\n',
}


class Checkout:
    def __init__(self, home, name):
        self.home = home
        self.root = home / name
        shutil.copytree(LAUNCH, self.root / "launch")
        for path, text in PROJECT.items():
            (self.root / path).parent.mkdir(parents=True, exist_ok=True)
            (self.root / path).write_text(text)
        (home / "bin").mkdir()
        for path, text in {"bin/micromamba": MICROMAMBA_DOUBLE, "python": PYTHON_DOUBLE}.items():
            (home / path).write_text(text)
            (home / path).chmod(0o755)
        self.variables = {"HOME": str(home), "PATH": f"{home}/bin:{os.environ['PATH']}"}

    def run(self, script, *arguments, stdin="", **variables):
        return subprocess.run(
            [self.root / "launch" / script, *arguments],
            cwd=self.home,
            env=self.variables | variables,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=60,
        )

    def installs(self):
        return len((self.home / "installs").read_text().splitlines())


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path, "checkout")


def test_the_command_has_the_callers_folder_streams_and_status(checkout):
    result = checkout.run("env", "sh", "-c", "greet; pwd; cat; exit 7", stdin="typed")
    assert (result.returncode, result.stdout) == (7, f"hello\n{checkout.home}\ntyped")


def test_a_second_run_makes_nothing_and_says_nothing(checkout):
    checkout.run("env", "true")
    result = checkout.run("env", "greet")
    assert (result.stdout, result.stderr, checkout.installs()) == ("hello\n", "", 1)


def test_a_changed_source_is_built_and_a_failed_build_runs_nothing(checkout):
    checkout.run("env", "true")
    (checkout.root / "src/greet").write_text("#!/bin/sh\necho again\n")
    assert checkout.run("env", "greet").stdout == "again\n"
    (checkout.root / "src/greet").unlink()
    result = checkout.run("env", "greet")
    assert (result.returncode, result.stdout) == (1, "")


def test_a_changed_environment_is_made_again_and_discards_the_build(checkout):
    checkout.run("env", "true")
    (checkout.root / "build/old").touch()
    (checkout.root / "environment.yml").write_text("dependencies: [tool=2]\n")
    assert checkout.run("env", "greet", TOOL_VERSION="2").stdout == "hello\n"
    assert checkout.installs() == 2
    assert not (checkout.root / "build/old").exists()


def test_a_half_made_environment_is_made_again(checkout):
    failed = checkout.run("env", "echo", "ran", INSTALL_STATUS="1")
    assert (failed.returncode, failed.stdout) == (1, "")
    assert checkout.run("env", "greet").stdout == "hello\n"
    assert checkout.installs() == 2


def test_a_moved_checkout_still_works(checkout):
    checkout.run("env", "true")
    checkout.root = checkout.root.rename(checkout.home / "moved")
    assert checkout.run("env", "greet").stdout == "hello\n"
    assert checkout.installs() == 2


@pytest.mark.parametrize("path", [".env", ".env/pyvenv.cfg"])
def test_a_users_own_dotenv_file_or_folder_is_kept(checkout, path):
    (checkout.root / path).parent.mkdir(exist_ok=True)
    (checkout.root / path).write_text("KEY=value\n")
    assert "move it away" in checkout.run("env", "true").stderr
    assert (checkout.root / path).read_text() == "KEY=value\n"


def test_a_dotenv_file_is_kept_after_a_failed_installation_too(checkout):
    checkout.run("env", "true", INSTALL_STATUS="1")
    shutil.rmtree(checkout.root / ".env")
    (checkout.root / ".env").write_text("KEY=value\n")
    assert "move it away" in checkout.run("env", "true").stderr


def test_runs_at_once_share_one_installation(checkout):
    command = [checkout.root / "launch/env", "true"]
    runs = [subprocess.Popen(command, env=checkout.variables) for _ in range(4)]
    assert [run.wait(60) for run in runs] == [0] * 4
    assert checkout.installs() == 1


def test_a_path_with_spaces_works_through_a_symbolic_link(tmp_path):
    checkout = Checkout(tmp_path, "my checkout")
    (tmp_path / "link").symlink_to(checkout.root / "launch/env")
    assert checkout.run(tmp_path / "link", "greet").stdout == "hello\n"
    assert " " not in (tmp_path / "installs").read_text()
    refused = checkout.run("env", "true", XDG_CACHE_HOME=str(tmp_path / "my cache"))
    assert refused.returncode == 1
    assert "set XDG_CACHE_HOME" in refused.stderr


def test_the_callers_flags_and_python_path_are_left_out(checkout):
    variables = {"CXXFLAGS": "-fbogus", "PYTHONPATH": "/other", "WEIGHTCAST_CUDA": "OFF"}
    result = checkout.run("env", "printenv", "PYTHONPATH", **variables)
    assert result.stdout == f"{checkout.root}/build/python\n"
    assert (checkout.root / "build/flags").read_text() == "|OFF"


def test_more_ranks_than_cores_start_and_none_is_bound(checkout):
    cores = len(os.sched_getaffinity(0))
    for ranks in (1, cores + 1):
        result = checkout.run("env", "mpirun", "-np", str(ranks), "nproc")
        assert result.stdout.split() == [str(cores)] * ranks


def test_the_users_mpi_settings_win(checkout):
    name = "OMPI_MCA_mpi_yield_when_idle"
    assert checkout.run("env", "printenv", name).stdout == "1\n"
    assert checkout.run("env", "printenv", name, **{name: "0"}).stdout == "0\n"
    (checkout.home / ".openmpi").mkdir()
    (checkout.home / ".openmpi/mca-params.conf").write_text("mpi_yield_when_idle = 0\n")
    assert checkout.run("env", "printenv", name).stdout == ""


def test_a_download_with_the_wrong_checksum_is_never_run(checkout):
    tools = checkout.home / "tools"
    tools.mkdir()
    needed = "bash cat curl dirname flock head mkdir realpath rm sha256sum touch uname"
    for tool in needed.split():
        (tools / tool).symlink_to(shutil.which(tool) or pytest.fail(f"found no {tool}"))
    url = (checkout.home / "bin/micromamba").as_uri()
    result = checkout.run("env", "true", PATH=str(tools), WEIGHTCAST_MICROMAMBA_URL=url)
    assert result.returncode == 1
    assert "checksum" in result.stderr
    assert list((checkout.root / ".launch").rglob("micromamba*")) == []


def test_the_quickstart_runs_the_loop_on_four_ranks_and_has_its_status(checkout):
    result = checkout.run("quickstart", "--layout", "int4, mla")
    assert (result.returncode, result.stdout) == (0, "--layout|int4, mla\n" * 4)
    assert "weightcast sync" in result.stderr
    assert checkout.run("quickstart", LOOP_STATUS="2").returncode == 2


def test_slow_tests_run_only_by_name(checkout):
    default = checkout.run("test")
    assert default.returncode == 0
    assert "out of 2" in default.stdout
    named = checkout.run("test", "roke")
    assert named.returncode != 0
    assert "1 tests failed out of 1" in named.stdout


def test_a_tests_name_is_plain_text_and_must_match(checkout):
    result = checkout.run("test", "a.b[2]")
    assert result.returncode == 0
    assert "a.b[2]" in result.stdout
    assert "axb2" not in result.stdout
    assert checkout.run("test", "a.*").returncode != 0


def test_several_names_run_together_and_each_must_match(checkout):
    assert "out of 2" in checkout.run("test", "axb2", "scripted").stdout
    assert "out of 2" in checkout.run("test").stdout
    assert "out of 3" in checkout.run("test", "--thorough").stdout
    assert "out of 4" in checkout.run("test", "--thorough", "axb2", "scripted").stdout
    refused = checkout.run("test", "--thorough", "axb2", "absent")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "no test's name contains 'absent'" in refused.stderr


def test_only_the_selected_tests_get_their_environments(checkout):
    for selection, made in ([], []), (["scripted"], [".env-scripted"]):
        assert checkout.run("test", *selection).returncode == 0
        assert [path.name for path in checkout.root.glob(".env-*")] == made


def test_a_pip_environment_is_made_again_after_a_failure_or_a_change(checkout):
    assert "starts it again" in checkout.run("test", "piped", PIP_STATUS="1").stderr
    for requirement in "one", "one", "two":
        (checkout.root / "tests/python/piped/requirements.txt").write_text(f"{requirement}\n")
        assert checkout.run("test", "piped").returncode == 0
    assert (checkout.home / "required").read_text().split() == ["one", "one", "two"]
