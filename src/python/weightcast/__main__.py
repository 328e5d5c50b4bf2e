"""The `weightcast` command. It runs in this process, which has loaded the right torch."""

import os
import signal
import sys

from weightcast import _core
from weightcast._doctor import _command as doctor
from weightcast._push import _command as push


def main() -> int:
    command, words = sys.argv[1:2], sys.argv[2:]
    if command == ["push"]:
        return push.main(words)
    # src/cli/run.cpp has the same rule. Only a URL has a colon, and without one ranks are checked.
    if command == ["doctor"] and any(":" in word for word in words):
        return doctor.main(words)
    # Python's handlers would never run, since the command does not return to the interpreter.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    return _core.run_command([os.fsencode(argument) for argument in sys.argv])


if __name__ == "__main__":
    sys.exit(main())
