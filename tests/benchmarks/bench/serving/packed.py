"""The baseline: vLLM's own trainer and client for its packed broadcast, on several servers."""

import contextlib
import socket
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from ranks import free_port  # type: ignore[import-not-found]
from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
from vllm.distributed.weight_transfer.nccl_engine import (
    NCCLTrainerInitInfo,
    NCCLTrainerWeightTransferEngine,
)

from bench.baselines.packed import BUCKETS
from bench.serving import nccl_shims

FLAGS = (
    '--weight-transfer-config={"backend": "nccl"}',
    f"--worker-extension-cls={nccl_shims.__name__}.Extension",
)
warnings.filterwarnings("ignore", "Tensor .* exceeds buffer_size_bytes")  # it gets a larger buffer


class Tensors(WeightSource):  # type: ignore[misc]
    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self._tensors = tensors

    def metadata(self) -> list[ParamMeta]:
        return [ParamMeta(name, it.dtype, tuple(it.shape)) for name, it in self]

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        return iter(self._tensors.items())


class Clients:
    """vLLM's HTTP client speaks to one server. This makes each of its calls on all at once."""

    def __init__(self, urls: list[str], pool: ThreadPoolExecutor) -> None:
        self._clients, self._pool = [HTTPVLLMWeightSyncClient(url) for url in urls], pool

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        def join(client: Any) -> None:
            offset = 1 + self._clients.index(client)
            client.init_weight_transfer_engine(init_info | {"rank_offset": offset})

        list(self._pool.map(join, self._clients))

    def __getattr__(self, name: str) -> Callable[..., object]:
        return lambda *arguments: list(
            self._pool.map(lambda client: getattr(client, name)(*arguments), self._clients)
        )


@contextlib.contextmanager
def connect(urls: list[str], tensors: dict[str, torch.Tensor]) -> Iterator[Callable[[], None]]:
    """Gives a function that pauses the servers, sends them `tensors`, and resumes them."""
    info = NCCLTrainerInitInfo(
        master_address=socket.gethostbyname(socket.gethostname()),
        master_port=free_port(),
        world_size=1 + len(urls),
        packed_buffer_size_bytes=sum(it.nbytes for it in tensors.values()) // BUCKETS,
        rank=0,
    )
    with ThreadPoolExecutor(len(urls)) as pool:
        clients = Clients(urls, pool)
        engine = NCCLTrainerWeightTransferEngine.trainer_init(
            info, client=clients, source=Tensors(tensors)
        )

        def update() -> None:
            clients._post("pause?mode=abort")
            engine.send_weights()
            clients._post("resume")

        yield update
        engine.shutdown()
