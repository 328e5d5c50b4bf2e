"""The `weightcast` command. It runs in this process, which has loaded the right torch."""

import os
import signal
import sys

from weightcast import _core
from weightcast._push import _command


def main() -> int:
    if sys.argv[1:2] == ["push"]:
        return _command.main(sys.argv[2:])
    # Python's handlers would never run, since the command does not return to the interpreter.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    return _core.run_command([os.fsencode(argument) for argument in sys.argv])


if __name__ == "__main__":
    sys.exit(main())
