"""Lets vLLM's `nccl` weight-transfer backend run on a CPU with its files unedited.

Importing this module replaces NCCL's communicator and CUDA's streams. A worker imports it for
`--worker-extension-cls`.
"""

import contextlib
import queue
import socket
import threading
from types import SimpleNamespace

import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer import nccl_common, packed_tensor

CHUNK = 128 << 10
HEADER = 8


class Extension:
    """Adds nothing to the worker."""


class Ring:
    """Broadcasts as NCCL's ring does: each rank passes a chunk on as soon as it has it.

    Gloo's broadcast would send the model twice over the trainer's link. A thread receives the next
    buffer while the worker loads the last, as the second of vLLM's two streams would.
    """

    def __init__(self, host: str, port: int, rank: int, size: int, device: object) -> None:
        self._store = dist.TCPStore(host, port, size, is_master=rank == 0)
        self._rank = rank
        self._next: socket.socket | None = None
        self._arrived: queue.Queue[torch.Tensor] = queue.Queue(maxsize=1)
        with socket.create_server((socket.gethostname(), 0)) as listener:
            self._store.set(str(rank), "{}:{}".format(*listener.getsockname()))
            if rank + 1 < size:
                address, _, number = self._store.get(str(rank + 1)).decode().partition(":")
                self._next = socket.create_connection((address, int(number)))
                self._next.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if rank > 0:
                threading.Thread(
                    target=self._relay, args=listener.accept()[:1], daemon=True
                ).start()

    def broadcast(self, tensor: torch.Tensor, src: int) -> None:
        if self._rank == src:
            self._send(len(tensor).to_bytes(HEADER))
            self._send(tensor.numpy().data)
        else:
            tensor.data = self._arrived.get()

    def destroy(self) -> None:
        if self._next:
            self._next.close()

    def _send(self, data: bytes | memoryview) -> None:
        if self._next:
            self._next.sendall(data)

    def _relay(self, previous: socket.socket) -> None:
        with previous, previous.makefile("rb") as stream:
            while header := stream.read(HEADER):
                self._send(header)
                buffer = torch.empty(int.from_bytes(header), dtype=torch.uint8)
                view = buffer.numpy().data
                for start in range(0, len(view), CHUNK):
                    stream.readinto(view[start : start + CHUNK])
                    self._send(view[start : start + CHUNK])
                self._arrived.put(buffer)


_STREAM = SimpleNamespace(synchronize=lambda: None)
nccl_common.stateless_init_process_group = Ring
packed_tensor._get_streams = lambda device, count: [_STREAM] * count
vars(torch.cuda).update(stream=contextlib.nullcontext)
vars(torch.accelerator).update(current_device_index=lambda: 0)
