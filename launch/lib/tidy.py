"""Usage: tidy.py BUILD complete|partial [CLANG FLAG]... -- FILE...

Runs clang-tidy on the files. Reading torch's and GoogleTest's headers is most of its work, so the
files that one CMakeLists.txt compiles with the same flags are checked as one text. If that is not
clean, as when private names collide, each half is checked, down to single files, whose findings are
shown. A file that the build does not compile is named, and is an error if the build is complete.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SETTINGS = Path(__file__).resolve().parents[2] / ".clang-tidy"
TIDY = ["clang-tidy", "--quiet", f"--config-file={SETTINGS}"]
# clang cannot read g++'s precompiled headers, and the other flags matter only to generating code.
UNWANTED = re.compile(
    r' -Winvalid-pch -include .*cmake_pch[.]hxx"?| -o .* -c .*$'
    r"| (-O\w|-fPI[CE]|--param=\S+|-Wno-subobject-linkage)(?= )"
)


def read_commands(build: str) -> dict[Path, tuple[str, str]]:
    """Maps each source, in the build's order, to its CMake folder and its command."""
    commands: dict[Path, tuple[str, str]] = {}
    for entry in json.loads(Path(build, "compile_commands.json").read_text()):
        sources = [Path(entry["file"])]
        if sources[0].parent.name == "Unity":
            names = re.findall(r'^#include "(.*)"$', sources[0].read_text(), re.MULTILINE)
            sources = [Path(name) for name in names]
        folder = entry["output"].rpartition("CMakeFiles/")[0]
        for source in sources:
            commands.setdefault(source, (folder, UNWANTED.sub("", entry["command"])))
    return commands


def is_clean_as_one(files: list[Path], flags: list[str]) -> bool:
    with tempfile.NamedTemporaryFile(suffix=".cpp") as joined:
        joined.writelines(file.read_bytes() for file in files)
        joined.flush()
        command = [*TIDY, "--checks=-readability-duplicate-include", joined.name, "--", *flags]
        return subprocess.run(command, capture_output=True).returncode == 0


def check(files: list[Path], flags: list[str]) -> bool:
    if len(files) == 1:
        return subprocess.call([*TIDY, files[0], "--", *flags]) == 0
    half = len(files) // 2
    return is_clean_as_one(files, flags) or check(files[:half], flags) & check(files[half:], flags)


def main(build: str, extent: str, *rest: str) -> int:
    commands = read_commands(build)
    split = rest.index("--")
    wanted = {Path(name).absolute() for name in rest[split + 1 :]}
    # The order is the reverse of the build's, so that a file cannot pass both only because of what
    # one other file includes.
    groups = defaultdict(list)
    for file in filter(wanted.__contains__, reversed(commands)):
        groups[commands[file]].append(file)

    is_whole = True
    for file in sorted(wanted - commands.keys()):
        beside = [
            command for other, (_, command) in commands.items() if other.parent == file.parent
        ]
        if file.name.startswith("no_") and beside:  # it stands in for what another build lacks
            groups[str(file), beside[0]].append(file)
        else:
            print(f"clang-tidy cannot check {file}, which this build does not compile", flush=True)
            is_whole = False

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        verdicts = [
            pool.submit(check, files, [*shlex.split(command)[1:], *rest[:split]])
            for (_, command), files in sorted(groups.items(), key=lambda group: -len(group[1]))
        ]
    is_clean = all(verdict.result() for verdict in verdicts)
    return 0 if is_clean and (is_whole or extent == "partial") else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
