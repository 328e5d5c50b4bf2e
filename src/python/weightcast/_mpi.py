"""Launching with `mpirun`."""

import functools
import time
import weakref
from typing import TYPE_CHECKING

from weightcast import _core
from weightcast._broadcaster import close_all
from weightcast._errors import UsageError

if TYPE_CHECKING:
    from mpi4py import MPI

_worlds: "weakref.WeakSet[_core.World]" = weakref.WeakSet()


def mpi_world(comm: "MPI.Intracomm | None" = None) -> _core.World:
    """The ranks of an mpi4py communicator, by default COMM_WORLD, all of which must call this."""
    if not _core.HAS_MPI:
        raise UsageError(
            "this weightcast was built without MPI. Use join_trainer and join_engine, or install "
            "MPI and build it again with WEIGHTCAST_MPI=ON"
        )
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise UsageError("mpi_world needs mpi4py; run: pip install mpi4py") from error

    comm = MPI.COMM_WORLD if comm is None else comm
    if not MPI.Is_initialized() or MPI.Is_finalized():
        raise UsageError("MPI is not running; call mpi_world after MPI.Init_thread()")
    if not isinstance(comm, MPI.Comm) or comm == MPI.COMM_NULL or comm.Is_inter():
        raise UsageError(f"expected an mpi4py intracommunicator with this rank in it, not {comm}")
    _check_same_library(MPI.Get_library_version())
    _close_before_finalize()

    arrival = comm.Ibarrier()  # a late rank is awaited here, where Ctrl-C works
    while not arrival.Test():
        time.sleep(0.001)
    world = _core.mpi_world(comm.py2f())
    _worlds.add(world)
    return world


def _check_same_library(version: str) -> None:
    theirs, ours = version.rstrip("\0"), _core.running_mpi()
    if ours != theirs:
        raise UsageError(
            f"mpi4py runs on {theirs.splitlines()[0]}, but weightcast is linked to another MPI "
            "library. The wheel needs Open MPI. Otherwise, build both from source with the same "
            "mpicc on PATH: for mpi4py, run pip install --force-reinstall --no-binary mpi4py mpi4py"
        )


@functools.cache
def _close_before_finalize() -> None:
    """Closes all worlds in MPI.Finalize(), which starts by freeing COMM_SELF's attributes."""
    from mpi4py import MPI

    key = MPI.Comm.Create_keyval(delete_fn=lambda *_: close_all(_worlds))
    MPI.COMM_SELF.Set_attr(key, None)
