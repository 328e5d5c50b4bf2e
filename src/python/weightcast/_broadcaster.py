"""One rank's end of the job."""

import atexit
import contextlib
import copy
import dataclasses
import os
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Self

from weightcast import _core
from weightcast._errors import ClosedError, Error, UsageError
from weightcast._gate import Gate, seconds_of
from weightcast._monitor import Monitor
from weightcast._options import Options, Transport
from weightcast._pending import PendingUpdate
from weightcast._progress import progress
from weightcast._report import Fleet, Report
from weightcast._roles import Rollout, Trainer
from weightcast._server import Server
from weightcast._service import Service

_open: "weakref.WeakSet[Broadcaster]" = weakref.WeakSet()


def close_all(worlds: Container[_core.World | None] | None = None) -> None:
    """Closes every Broadcaster, or those of `worlds`."""
    with contextlib.ExitStack() as stack:
        for broadcaster in list(_open):
            if worlds is None or broadcaster._world in worlds:
                stack.callback(broadcaster.close)


# At that point Python hooks can still run, and mpi4py has not yet finalised MPI.
atexit.register(close_all)
os.register_at_fork(after_in_child=_open.clear)  # a child must not say that its parent has left


def _sort_roles(role: object, second: object) -> tuple[Trainer | None, Rollout | None]:
    if isinstance(role, Trainer) and isinstance(second, Rollout | None):
        return role, second
    if isinstance(role, Rollout) and second is None:
        return None, role
    given = " and ".join(type(it).__name__ for it in (role, second) if it is not None)
    raise UsageError(
        f"a Broadcaster takes a Trainer, a Rollout, or both in that order, not {given or None}; "
        "give Options as options="
    )


def _settle_gpu(options: Options, roles: Iterable[Trainer | Rollout | None]) -> Options:
    gpus = {role.gpu for role in roles if role is not None and role.gpu is not None}
    if options.gpu is not None or not gpus:
        return options
    if len(gpus) > 1:
        raise UsageError(f"a rank has one GPU, but its two roles name {sorted(gpus)}")
    return dataclasses.replace(options, gpu=gpus.pop())


class Broadcaster:
    """Every rank of `world` makes one. Together they agree on a plan, or all raise.

    One update, check or service runs at a time. `gate`, `sleep`, `wake_up`, `release`, `leave` and
    `close` are safe from any thread.
    """

    def __init__(
        self,
        world: _core.World,
        role: Trainer | Rollout,
        rollout: Rollout | None = None,
        /,
        *,
        options: Options | None = None,
    ) -> None:
        trainer, rollout = _sort_roles(role, rollout)
        options = _settle_gpu(options or Options(), (trainer, rollout))
        self._world: _core.World | None = world
        self._is_trainer = trainer is not None

        # Reentrant, as a signal handler may close. It guards the next four.
        self._changed = threading.Condition(threading.RLock())
        self._calls: dict[object, threading.Thread | None] = {}  # those in progress
        self._receiving: _core.Stop | None = None
        self._is_closed = False
        self._is_leaving = False

        self._give_up = _core.Stop()
        self._monitor, servers = Monitor(), list[Server]()
        if trainer is not None and isinstance(trainer.servers, list | tuple):
            trainer = copy.copy(trainer)
            trainer.servers = servers = [self._monitor.watch(it) for it in trainer.servers]
        with progress("join", is_shown=isinstance(world, _core.World) and world.rank == 0):
            self._native = _core.Broadcaster.make(world, trainer, rollout, options, self._give_up)
        self._is_destroyed = False
        self._destroying = threading.RLock()
        self._gate = None if rollout is None else Gate(self._native.gate())
        self._transport = self._native.transport()
        _open.add(self)
        if trainer is not None and self._is_first_trainer_rank():
            self._monitor.names.update({it.engine: it.name for it in servers})
            self._monitor.start(self.fleet)

    @property
    def gate(self) -> Gate:
        """This rank's gate, which stays valid after the Broadcaster has closed."""
        if self._gate is None:
            raise UsageError("this rank has no Rollout, and so no gate")
        return self._gate

    @property
    def transport(self) -> Transport:
        """The transport that the ranks now use, or last used; never "auto"."""
        with contextlib.suppress(ClosedError), self._call() as native:
            self._transport = native.transport()
        return self._transport

    @property
    def ticket(self) -> int:
        """Numbers this trainer rank's latest `update`, `check` or `together`, from 1."""
        with self._call() as native:
            return native.ticket()

    def update(
        self, version: int, *, only: Iterable[str] | None = None, resume: bool = True
    ) -> Report:
        """Returns once every engine has resumed with `version`, or raises on every rank.

        Every trainer rank calls it with the same arguments. `only` names the tensors to send, as
        in `Trainer.ignore`; the rest keep their bytes. With `resume=False`, `Trainer.servers` stay
        paused until `resume_servers`.
        """
        send = self._native.update if resume else self._native.update_paused
        return self._send(f"update {version}", lambda: send(version, only))

    def resume_servers(self) -> None:
        """Every trainer rank calls it. Raises EngineError if a server holds no whole version."""
        with self._call() as native, self._monitor.showing("resume"):
            native.resume_servers()

    def catch_up(self) -> Report:
        """Sends the last committed version to the engines that wait for their first, and no other.

        Every trainer rank calls it. An engine that fails is dropped. It raises WeightsError if an
        engine is waiting but the trainer's weights have changed since that version.
        """
        return self._send("catch-up", self._native.catch_up)

    def fleet(self) -> Fleet:
        """The job's engines and their version.

        Only the first trainer rank may call `fleet`, `add_server` and `remove_server`. It may do so
        on any thread and at any time.
        """
        with self._call() as native:
            return native.fleet()

    def add_server(self, server: Server) -> None:
        """Call it once the server's workers have made their Broadcasters in this elastic World.

        It raises PlanError if they cannot take the model. Otherwise the next full update or
        `catch_up` admits them. Any engine with their number is removed at the next call.
        """
        with self._call() as native:
            native.add_server(self._monitor.watch(server))
            self._monitor.names[server.engine] = server.name

    def remove_server(self, engine: int) -> None:
        """From the next call on, goes on without that server, and neither pauses nor retires it."""
        with self._call() as native:
            native.remove_server(engine)
            self._monitor.names.pop(engine, None)

    def update_async(self, version: int, *, only: Iterable[str] | None = None) -> PendingUpdate:
        """Runs `source_ready` and `get_shards`, and leaves the rest of `update` to a new thread.

        No other update or check may begin until it is done. A Stream cannot be sent this way.
        """
        with self._call() as native, contextlib.ExitStack() as stack:
            stack.enter_context(self._call_on(None))  # until the update ends
            with self._monitor.recording_failure():
                started = native.update_async(version, only)
            return PendingUpdate(started, version, self._monitor, stack.pop_all().close)

    def check(self) -> None:
        """Proves that every engine holds what the trainer does, or raises MismatchError.

        Every trainer rank calls it, after an update and before its weights change again.
        """
        with self._call() as native, self._monitor.showing("check"):
            native.check()

    def together(self, work: Callable[[], object]) -> None:
        """Runs each trainer rank's own `work`. If it raises on any, HookError is raised on all."""
        if not callable(work):
            raise UsageError(f"together() takes a callable, not {type(work).__name__}")
        with self._call() as native:
            native.together(work)

    def receive(self, timeout: float | None = None, *, after: int = 0) -> Report | None:
        """Waits for the next update or check, and takes part. For ranks that are rollout alone.

        Gives None once the trainer has left, this engine has been dropped, or another thread closes
        this Broadcaster. Raises TimeoutError if nothing has begun within `timeout` seconds. The
        trainer's calls up to the `ticket` that is given as `after` are passed over.
        """
        seconds = seconds_of(timeout)
        stop = _core.Stop()
        timer = threading.Timer(seconds, stop.request)
        timer.daemon = True
        with self._call() as native, self._turn_to_receive(stop):
            try:
                if seconds < threading.TIMEOUT_MAX:
                    timer.start()
                report = native.receive(stop, after)
            finally:
                timer.cancel()
        if report is None and stop.requested and not self._is_closed:
            raise TimeoutError(f"no update began within {timeout} s")
        return report

    def serve(
        self,
        *,
        on_update: Callable[[Report], object] | None = None,
        on_error: Callable[[Error], object] | None = None,
    ) -> Service:
        """Receives on a new thread until the trainer leaves, failed updates notwithstanding.

        The observers run on that thread. Without `on_error`, errors are logged. An exception that
        is not weightcast's closes this Broadcaster, and `on_error` is given a ClosedError.
        """
        stop = _core.Stop()
        held = contextlib.ExitStack()  # until the service ends, so that `close` waits for it
        service = Service(self._native, stop, on_update, on_error, self.close, held.close)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._call_on(service._thread))
            stack.enter_context(self._turn_to_receive(stop))
            held.push(stack.pop_all())
        service._thread.start()
        return service

    def install(self, *, after: int) -> None:
        """Runs the paused part of the staged update that `serve` is taking, until that has ended.

        It is for a Rollout with `installs_on_request`, and `after` is what `Server.receive` is
        given. A failure goes to the service's `on_error`.
        """
        with self._call() as native:
            native.install(after)

    def sleep(self, level: int) -> None:
        """Releases this rank's weights and cache. After level 2, a full update must follow."""
        with self._call() as native:
            native.sleep(level)

    def wake_up(self, tags: Iterable[str] = ()) -> None:
        """Regains "weights", "kv_cache", or with no tags both."""
        with self._call() as native:
            native.wake_up(tags)

    def forget_delta_base(self) -> None:
        """Makes the next update dense, after the engine has itself dropped or changed weights."""
        with self._call() as native:
            native.forget_delta_base()

    def release(self) -> None:
        """Frees this rank's buffers, communicator and staged copy, until the next update."""
        with self._call() as native:
            native.release()

    def leave(self) -> None:
        """Leaves the job for good, and is otherwise like `close`.

        On a rollout rank it shuts the gate, and the next update goes on without that whole engine.
        On the trainer's ranks it ends the job, even an elastic one.
        """
        with self._changed:
            if self._is_closed and not self._is_leaving:
                raise ClosedError("this Broadcaster is closed; call leave() in place of close()")
            self._is_leaving = True
        self.close()

    def close(self) -> None:
        """Stops any service, lets an update in progress finish, and tells the other ranks.

        Ctrl-C makes that update fail instead. Closing twice is harmless.
        """
        with self._changed:
            self._is_closed = True
            if self._receiving is not None:
                self._receiving.request()
            callers = self._calls.values()
            if callers and (_core.is_library_thread() or threading.current_thread() in callers):
                return  # from a hook; the last call to end does the rest
            try:
                self._changed.wait_for(lambda: not self._calls)
            except KeyboardInterrupt:
                self._give_up.request()
                raise
        self._destroy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and issubclass(kind, KeyboardInterrupt):
            self._give_up.request()
        self.close()

    def _is_first_trainer_rank(self) -> bool:
        """That need not be rank 0 of the World. The core answers `fleet` on no other rank."""
        try:
            self._native.fleet()
        except UsageError:
            return False
        return True

    def _send(self, title: str, send: Callable[[], Report]) -> Report:
        with self._call(), self._monitor.showing(title), self._monitor.recording_failure():
            report = send()
        self._monitor.record(report)
        return report

    def _call(self) -> contextlib.AbstractContextManager[_core.Broadcaster]:
        return self._call_on(threading.current_thread())

    @contextlib.contextmanager
    def _call_on(self, thread: threading.Thread | None) -> Iterator[_core.Broadcaster]:
        """Makes `close` wait for a call on `thread`. None stands for a thread of the library's."""
        call = object()
        try:
            with self._changed:
                if self._is_closed:
                    raise ClosedError("this Broadcaster is closed")
                self._calls[call] = thread
            yield self._native
        finally:
            with self._changed:
                self._calls.pop(call, None)
                is_last = self._is_closed and not self._calls
                self._changed.notify_all()
            if is_last:
                self._destroy()

    @contextlib.contextmanager
    def _turn_to_receive(self, stop: _core.Stop) -> Iterator[None]:
        if self._is_trainer:
            raise UsageError("a trainer rank calls update(), which also receives for its Rollout")
        with self._changed:
            if self._receiving is not None:
                raise UsageError("this Broadcaster is already in receive() or serve()")
            self._receiving = stop
            if self._is_closed:
                stop.request()
        try:
            yield
        finally:
            self._receiving = None

    def _destroy(self) -> None:
        with self._destroying:
            if not self._is_destroyed:
                self._is_destroyed = True
                _open.discard(self)
                self._monitor.stop()
                try:
                    self._transport = self._native.transport()
                    if self._is_leaving:
                        self._native.leave()
                finally:
                    self._native.close()
                    self._world = None  # so that its sockets close with the last other user
