"""The two processes: their connection, and the weights that they move."""

import json
import socket
import time
from pathlib import Path
from typing import Any, Protocol

import torch

import weightcast as wc

SENDER_HOST = "host0"
PORT = 29500  # nothing else runs on the cluster's hosts
PATIENCE = 120
"""The seconds that the processes have to meet, and that a turn may take."""


class Mover(Protocol):
    """A way to move the weights. Its constructor connects and registers, which is not timed."""

    tensors: list[torch.Tensor]
    """What it reads on the sender, and writes on the receiver: the weights, in order."""

    def send(self, version: int, /) -> None:
        """Returns once the sender knows that the receiver has every byte."""

    def receive(self) -> None: ...


class Pair:
    """This process's end. Its waits block, so they take no CPU time from the other end."""

    def __init__(self, model: Path) -> None:
        self.sends = socket.gethostname() == SENDER_HOST
        self.address = socket.gethostbyname(socket.gethostname())
        self.socket = accept() if self.sends else connect()
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        specs = wc.Model.open(model).tensors()
        self.tensors = {spec.name: torch.zeros(spec.shape, dtype=spec.dtype) for spec in specs}
        """Allocated one by one, as a model's are."""
        count = sum(tensor.numel() for tensor in self.tensors.values())
        torch.manual_seed(0)
        self.weights = torch.randn(count, dtype=specs[0].dtype)
        """What is to arrive. Each process makes its own."""
        self.buffer = self.weights if self.sends else torch.zeros_like(self.weights)
        """For a mover that takes the weights as one run of bytes."""

    def read(self, size: int) -> bytes:
        data = self.socket.recv(size, socket.MSG_WAITALL)
        if len(data) < size:
            raise ConnectionError("the other process has left")
        return data

    def exchange(self, value: Any = None) -> Any:
        """Gives the other process's value, so it also waits until that one is here."""
        message = json.dumps(value).encode()
        self.socket.sendall(len(message).to_bytes(8) + message)
        return json.loads(self.read(int.from_bytes(self.read(8))))


def accept() -> socket.socket:
    with socket.create_server((SENDER_HOST, PORT)) as server:
        server.settimeout(PATIENCE)
        return server.accept()[0]


def connect() -> socket.socket:
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return socket.create_connection((SENDER_HOST, PORT))
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)
