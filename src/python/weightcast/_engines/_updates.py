"""A worker's part in the updates and checks of one attachment, in either mode."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Callable, Iterator

from weightcast import (
    Broadcaster,
    ClosedError,
    DroppedError,
    EngineError,
    Error,
    LostRankError,
    Options,
    Rollout,
    Service,
    World,
)
from weightcast._engines._live import LiveModel
from weightcast._engines._lora import LoRAParameters
from weightcast._engines._parameters import Parameters

_log = logging.getLogger("weightcast")


def raise_if_trainer_lost(error: Exception) -> None:
    """Raising keeps the worker from answering through the store of a trainer that is dying."""
    if isinstance(error, LostRankError) and error.rank == 0:
        raise error


class Updates:
    """The engine's own thread makes all calls. In staged mode a service receives meanwhile.

    That service reads the live weights, but only `receive` changes them.
    """

    def __init__(
        self,
        live: LiveModel,
        parameters: Parameters | LoRAParameters,
        world: World,
        rollout: Rollout,
        options: Options,
        is_trainer_alive: Callable[[], bool],
    ) -> None:
        """Adds the parameters and their hooks to `rollout`. `options.on_wait` is for the join."""
        self.is_closed = False
        """It closes itself when this engine is dropped, and when the trainer has gone."""
        self._live, self._parameters = live, parameters
        self._timeout, self._is_staged = options.timeout, options.mode == "staged"
        self._stages_on_host, self._is_trainer_alive = rollout.stages_on_host, is_trainer_alive
        self._service: Service | None = None
        self._is_stopping = False
        self._receiving: threading.Thread | None = None
        # What is known of the next update or check.
        self._is_inspected = self._is_partial = self._had_version = False

        self._on_wait = options.on_wait
        self._broadcaster = Broadcaster(
            world,
            dataclasses.replace(
                rollout,
                get_parameters=parameters.make,
                target_ready=self._check_ready,
                finish=parameters.finish,
                installs_on_request=True,
            ),
            options=dataclasses.replace(options, on_wait=lambda: self._on_wait and self._on_wait()),
        )
        self._on_wait = self._watch
        self._serve()

    def inspect(self, is_partial: bool) -> None:
        """Raises unless the next update would leave every tensor valid."""
        self._is_inspected = self._is_partial = False
        self._check_weights(is_partial)
        self._is_inspected, self._is_partial = True, is_partial

    def receive(self, after: int) -> None:
        """Takes an update or a check in place, or installs the update that has been staged."""
        gate = self._broadcaster.gate
        invalidations = gate.invalidations
        self._receiving = threading.current_thread()
        try:
            if self._is_staged:
                self._broadcaster.install(after=after)
            else:
                self._broadcaster.receive(timeout=self._timeout, after=after)
        except (Error, TimeoutError) as error:
            self._note_failure(error)
            raise_if_trainer_lost(error)
        finally:
            self._receiving, self._is_inspected, self._is_partial = None, False, False
            if gate.invalidations != invalidations:
                for model in self._live.with_drafts():
                    if gate.version is None:
                        model.contents.tear()
                    else:
                        model.contents.commit()

    def release(self) -> None:
        with self._stopped():
            self._broadcaster.release()

    @contextlib.contextmanager
    def exclusively(self) -> Iterator[None]:
        """Implements `LiveModel.exclusively`."""
        if self._receiving:  # an update is running the engine's own code
            yield
            return
        with self._stopped() as has_stopped:
            self._is_inspected = False
            # The engine may want its GPU's memory. NCCL would free nothing without the trainer.
            if has_stopped and not self._stages_on_host and self._broadcaster.transport != "nccl":
                with contextlib.suppress(ClosedError):  # closing has freed it already
                    self._broadcaster.release()
            yield

    def close(self) -> None:
        self._stop()
        self._end()

    def _check_ready(self) -> None:
        if self._is_staged and self._receiving is threading.current_thread():
            self._check_unchanged()
            return
        is_partial, self._is_partial = self._is_partial, False
        if not self._is_inspected or self._live.is_asleep():  # `inspect` ran before the pause
            self._check_weights(is_partial)
        self._had_version = self._has_version()
        if not self._had_version:
            self._broadcaster.forget_delta_base()

    def _check_unchanged(self) -> None:
        """Runs before the vote, since a partial or delta update relies on the live weights."""
        self._check_weights(is_partial=False)
        if self._had_version and not self._has_version():
            raise EngineError(
                "the server's weights changed while the update was staged; send a full update"
            )

    def _check_weights(self, is_partial: bool) -> None:
        if self._live.is_asleep():
            raise EngineError("the server is asleep; wake its `weights` first")
        self._parameters.check_bound()
        for model in self._live.with_drafts():
            model.contents.check(is_partial)

    def _has_version(self) -> bool:
        return all(model.contents.has_version() for model in self._live.with_drafts())

    def _watch(self) -> None:
        """Runs ten times a second on any thread that waits for the trainer."""
        if not self._is_trainer_alive():  # a new trainer would order a new join
            self._end()
        elif self._is_stopping:
            raise EngineError(
                "the server went to sleep, loaded other weights or was detached during the update"
            )

    def _note_failure(self, error: Exception) -> None:
        """Only logs the failure, since the trainer's own call raises it."""
        if isinstance(error, DroppedError):
            _log.warning("weightcast goes on without this engine: %s", error)
            self._end()  # so that no later order succeeds
        elif not self._is_trainer_alive():
            _log.warning("weightcast has lost its trainer, and waits to be attached again")
            self._end()
        elif not self._is_stopping:  # stopping the service raises too, and is no failure
            _log.warning("weightcast did not take the update: %s", error)

    def _serve(self) -> None:
        def end_with(service: Service) -> None:
            with contextlib.suppress(Exception):  # which the service has logged
                service.join()
            if self._service is service:  # it has ended by itself
                self._end()

        if self._is_staged and not self.is_closed:
            self._service = service = self._broadcaster.serve(on_error=self._note_failure)
            threading.Thread(target=end_with, args=[service], daemon=True).start()

    def _stop(self) -> bool:
        """Fails any update in progress, which would otherwise wait for this thread to install."""
        service, self._service = self._service, None
        if service is None:
            return False
        self._is_stopping = True
        with contextlib.suppress(Exception):  # which the service has logged
            service.stop()
        self._is_stopping = False
        return True

    @contextlib.contextmanager
    def _stopped(self) -> Iterator[bool]:
        has_stopped = self._stop()
        try:
            yield has_stopped
        finally:
            if has_stopped:
                with contextlib.suppress(ClosedError):
                    self._serve()

    def _end(self) -> None:
        """Frees the staged copy once no call is in progress. Any thread may call it."""
        self.is_closed = True
        self._broadcaster.close()
