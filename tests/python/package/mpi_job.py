"""Two ranks that share MPI with mpi4py. Neither closes anything, and one finalises MPI itself."""

import sys

import pytest
import sample

import weightcast as wc

assert "mpi4py.MPI" not in sys.modules

from mpi4py import MPI  # noqa: E402

with pytest.raises(wc.UsageError, match="intracommunicator"):
    wc.mpi_world(MPI.COMM_NULL)
with pytest.MonkeyPatch.context() as patch, pytest.raises(wc.UsageError, match="another MPI"):  # noqa: PT012
    patch.setattr(MPI, "Get_library_version", lambda: "Some other MPI 1.0")
    wc.mpi_world()

backwards = MPI.COMM_WORLD.Split(key=-MPI.COMM_WORLD.rank)
world = wc.mpi_world(backwards)
assert (world.rank, world.size) == (1 - MPI.COMM_WORLD.rank, 2)

held = sample.weights(world.rank)
role = sample.trainer(held) if world.rank == 0 else sample.rollout(held)
broadcaster = wc.Broadcaster(world, role)
if world.rank == 0:
    broadcaster.update(1)
else:
    broadcaster.serve()
backwards.Barrier()
assert sample.equal(held, sample.weights(0))
print(f"rank {world.rank} is up to date over {broadcaster.transport}", flush=True)
if world.rank == 1:
    MPI.Finalize()
