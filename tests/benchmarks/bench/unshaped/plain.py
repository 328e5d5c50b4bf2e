"""The yardstick: one blocking socket, from one buffer into another."""

import torch

from bench.unshaped.pair import Pair

CALL_BYTES = 1 << 20  # one call for the whole buffer takes about a third longer


class PlainSocket:
    def __init__(self, pair: Pair) -> None:
        self.tensors = [pair.buffer]
        self._pair = pair
        self._bytes = memoryview(pair.buffer.view(torch.uint8).numpy())

    def send(self, _version: int, /) -> None:
        for offset in range(0, len(self._bytes), CALL_BYTES):
            self._pair.socket.sendall(self._bytes[offset : offset + CALL_BYTES])
        self._pair.read(1)

    def receive(self) -> None:
        left = self._bytes
        while left:
            count = self._pair.socket.recv_into(left[:CALL_BYTES])
            if count == 0:
                raise ConnectionError(f"the stream ended {len(left)} bytes short")
            left = left[count:]
        self._pair.socket.sendall(b"!")
