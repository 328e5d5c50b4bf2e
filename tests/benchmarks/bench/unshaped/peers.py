"""Usage: as bench.unshaped, in .env-peers, with the further movers `mooncake` and `nixl`.

Each writes the weights as one registered buffer, in the way that was fastest of those tried.
bench.unshaped_rows has their settings.
"""

import select
import sys
import time

import nixl_cu12 as nixl  # type: ignore[import-not-found]  # it crashes if torch is loaded first

from bench.unshaped import turns
from bench.unshaped.pair import Pair

POLL_SECONDS = 0.001


class Mooncake:
    def __init__(self, pair: Pair) -> None:
        # If it loaded the environment's zstd first, that would call into the wheel's own copy.
        from mooncake.engine import TransferEngine  # type: ignore[import-not-found]

        self.tensors = [pair.buffer]
        self._start, self._size = pair.buffer.data_ptr(), pair.buffer.nbytes
        self._engine = engine = TransferEngine()
        if engine.initialize(pair.address, "P2PHANDSHAKE", "tcp", "") != 0:
            raise RuntimeError("Mooncake's transfer engine did not start")
        if engine.register_memory(self._start, self._size) != 0:
            raise RuntimeError("Mooncake did not register the buffer")
        name = f"{pair.address}:{engine.get_rpc_port()}"
        self._peer, self._peer_start = pair.exchange([name, self._start])

    def send(self, _version: int, /) -> None:
        # The synchronous call spins, on a core that the engine's threads need.
        write = self._engine.transfer_submit_write(
            self._peer, self._start, self._peer_start, self._size
        )
        while (status := self._engine.transfer_check_status(write)) == 0:
            time.sleep(POLL_SECONDS)
        if status != 1:
            raise RuntimeError(f"Mooncake's write ended with status {status}")

    def receive(self) -> None:
        """The engine's own thread takes the bytes."""


class Nixl:
    """Both ends poll during their turn. A progress thread would spin during the others' too."""

    def __init__(self, pair: Pair) -> None:
        self.tensors = [pair.buffer]
        self._pair = pair
        config = nixl.nixl_agent_config(enable_prog_thread=False, backends=["UCX"])
        self._agent = agent = nixl.nixl_agent(pair.address, config)
        agent.register_memory(pair.buffer)
        start = pair.buffer.data_ptr()
        metadata, peer_start = pair.exchange([agent.get_agent_metadata().hex(), start])
        peer = agent.add_remote_agent(bytes.fromhex(metadata))
        if pair.sends:
            ends = [[(address, pair.buffer.nbytes, 0)] for address in (start, peer_start)]
            source, target = (agent.get_xfer_descs(end, "DRAM") for end in ends)
            self._write = agent.initialize_xfer("WRITE", source, target, peer)

    def send(self, _version: int, /) -> None:
        state = self._agent.transfer(self._write)
        while state == "PROC":
            state = self._agent.check_xfer_state(self._write)
        if state != "DONE":
            raise RuntimeError(f"NIXL's write ended in the state {state}")
        self._pair.socket.sendall(b"!")

    def receive(self) -> None:
        while not select.select([self._pair.socket], [], [], 0)[0]:
            self._agent.get_new_notifs()  # makes progress
        self._pair.read(1)


if __name__ == "__main__":
    turns.main(turns.MOVERS | {"mooncake": Mooncake, "nixl": Nixl}, *sys.argv[1:])
