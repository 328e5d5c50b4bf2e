"""Usage: tidy.py BUILD [CLANG FLAG]... -- FILE...

Runs clang-tidy on the files. Reading torch's and GoogleTest's headers is most of its work, so the
files of a folder that have the same flags are checked as one text. If that is not clean, as when
private names collide, each half is checked, down to single files, whose findings are shown.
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
# clang cannot read g++'s precompiled headers.
UNWANTED = re.compile(r' -Winvalid-pch -include .*cmake_pch[.]hxx"?| -o .* -c .*$')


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


def main(build: str, *rest: str) -> int:
    entries = json.loads(Path(build, "compile_commands.json").read_text())
    commands = {Path(entry["file"]): UNWANTED.sub("", entry["command"]) for entry in entries}
    split = rest.index("--")
    groups = defaultdict(list)
    for file in (Path(name).absolute() for name in rest[split + 1 :]):
        groups[file.parent, commands[file]].append(file)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        verdicts = [
            pool.submit(check, files, [*shlex.split(command)[1:], *rest[:split]])
            for (_, command), files in sorted(groups.items(), key=lambda group: -len(group[1]))
        ]
    return 0 if all(verdict.result() for verdict in verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
