"""An actor rank's part of an update. The manager in verl's driver calls it step by step."""

from __future__ import annotations

import dataclasses
import os
from typing import Any, NoReturn

import ray
from verl.checkpoint_engine import CheckpointEngine
from verl.utils.device import (
    get_device_id,
    get_device_name,
    get_torch_device,
    set_expandable_segments,
)
from verl.utils.torch_dtypes import PrecisionType

from weightcast import Attachment, Trainer, UsageError, attach
from weightcast._engines._callers import find_caller
from weightcast.integrations.verl._servers import RolloutServer
from weightcast.integrations.verl._settings import Settings, check_rollout
from weightcast.integrations.verl._trainers import trainer_of

Servers = tuple[RolloutServer, ...]


class WeightcastCheckpointEngine(CheckpointEngine):  # type: ignore[misc]
    """Sends the shards of verl's training engine straight to the workers of its servers.

    verl also makes one beside each worker of a standalone server, where it has nothing to do.

    Args:
        bucket_size: Unused, since it is the size of verl's buffers for whole tensors.
        is_master: verl gives it only on actor ranks.
        settings: The entries of `checkpoint_engine.engine_kwargs.weightcast`.
    """

    def __init__(self, bucket_size: int, is_master: bool | None = None, **settings: Any) -> None:
        self._settings = Settings.parse(settings)
        # A trainer with colocated and standalone replicas updates each kind on its own.
        self._attachments: dict[Servers, Attachment] = {}
        self._trainer: Trainer | None = None  # for an attachment that is yet to be made
        self._is_colocated = False  # the servers of the update in progress
        if is_master is not None:
            worker = find_caller("actor", "verl's actor worker")  # which is not passed
            check_rollout(worker.config.rollout, worker.config.model)
            self._engine = worker.actor.engine
            self._dtype = PrecisionType.to_dtype(worker.config.rollout.dtype)

    def load(self, servers: Servers, secret: str) -> None:
        """Does what may fail on one rank alone, so that the others do not wait for that one."""
        os.environ.setdefault("WEIGHTCAST_SECRET", secret)  # the hosts may share no home folder
        self._is_colocated = any(it.is_colocated for it in servers)
        if self._is_colocated:
            set_expandable_segments(False)
        self._move_parameters(get_device_name())
        if servers not in self._attachments:
            self._trainer = trainer_of(self._engine, self._dtype, self._settings)

    def send(self, servers: Servers, version: int) -> dict[str, float]:
        """Leaves the servers paused, with the new weights. Returns metrics for verl's log."""
        try:
            attachment = self._attachments.get(servers) or self._attach(servers)
            report = attachment.update(version, resume=False)
        except BaseException:
            self._detach(servers)  # so that the next update attaches any server that has restarted
            raise
        return report.metrics()

    def release(self, servers: Servers) -> None:
        self._attachments[servers].release()

    def resume(self, servers: Servers) -> None:
        self._attachments[servers].resume()

    def finalize(self) -> None:
        self._trainer = None
        self._move_parameters("cpu")
        if self._is_colocated:  # verl turns them on for training only in its own colocated update
            set_expandable_segments(True)

    def _attach(self, servers: Servers) -> Attachment:
        assert self._trainer
        self._detach(servers)
        options = self._settings.options
        if options.gpu is None and get_device_name() == "cuda":  # FSDP2 may keep shards on the host
            options = dataclasses.replace(options, gpu=get_device_id())
        self._attachments[servers] = attach(
            self._trainer,
            [server.client(self._settings) for server in servers],
            options=options,
            address=ray.util.get_node_ip_address().strip("[]"),
        )
        return self._attachments[servers]

    def _detach(self, servers: Servers) -> None:
        """Closes every attachment that has one of the servers."""
        for others in [it for it in self._attachments if set(it) & set(servers)]:
            self._attachments.pop(others).close()

    def _move_parameters(self, device: str) -> None:
        """Also gives the cached memory back, since a colocated server is about to wake."""
        if self._engine.is_param_offload_enabled:
            self._engine.to(device, model=True, optimizer=False, grad=False)
        get_torch_device().synchronize()  # verl's copies to and from the host do not block
        get_torch_device().empty_cache()

    @classmethod
    def _refuse(cls, *_: object, **__: object) -> NoReturn:
        raise UsageError(
            "the weightcast backend takes no stream of whole tensors; update through verl's "
            "CheckpointEngineManager.update_weights, and have a subclass call it with super()"
        )

    prepare = build_topology = init_process_group = send_weights = receive_weights = _refuse
