"""Calls the methods of an object in another process, through a pipe."""

import contextlib
import traceback


class RemoteError(Exception):
    """The cause of an error that `hear` raises. It holds the other process's traceback."""


def obey(target, pipe):
    """Answers each call, until the caller closes its end."""
    with contextlib.suppress(EOFError):
        while True:
            method, arguments, keywords = pipe.recv()
            try:
                pipe.send((getattr(target, method)(*arguments, **keywords), None))
            except Exception as error:
                pipe.send((error, traceback.format_exc()))


def tell(pipe, method, *arguments, **keywords):
    pipe.send((method, arguments, keywords))


def hear(pipe, timeout):
    """Returns or raises what the oldest call did. It is an EOFError if the process has died."""
    assert pipe.poll(timeout), f"a process gave no answer in {timeout} s"
    answer, trace = pipe.recv()
    if trace:
        raise answer from RemoteError(trace)
    return answer
