"""One SGLang server's HTTP routes, across the releases' different APIs."""

from __future__ import annotations

import contextlib
import enum
import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any

from weightcast import EngineError
from weightcast._engines._http import Call, HttpClient, RefusalError, bearer
from weightcast._server import Pause
from weightcast._versions import INCOMPLETE, version_in

LOADER = "weightcast.sglang.receive"
# Marks a request for the hooks that the loader's first call installs in each scheduler.
HOOKS = "weightcast"

_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.002, 0.05
# Fields that reveal a restart, because they change even if the flags do not.
_RESTART_FIELDS = ("random_seed", "startup_time")


class Dialect(enum.Enum):
    """The API for restoring and post-processing weights, identified by a route unique to it."""

    session = "/end_weight_update"  # first, since slime's patch keeps its route beside these
    slime = "/post_process_weights"
    bare = None


class Routes:
    def __init__(self, target: str | Call, api_key: str | None, admin_key: str | None) -> None:
        # With both keys set, SGLang accepts neither in the other's place.
        self._open = HttpClient(target, bearer(api_key))
        self._admin = HttpClient(target, bearer(admin_key or api_key))
        self.name, self.identity = self._open.name, self._open.identity
        self.url = None if callable(target) else target
        self.arguments: Mapping[str, Any] = {}
        self.model_info: Mapping[str, Any] = {}
        self.dialect = Dialect.bare
        self.generation = 0  # rises when the server has restarted, or something else has updated it
        self.has_hooks: bool | None = None  # what the latest `tell` found
        self._marks: list[object] | None = None
        self._labelled_marks: list[object] | None = None  # the marks at the last commit
        self._is_held = False  # this client has paused the server, and not resumed it
        self._label: str | None = None  # the server's weight version, as last read or set
        self._own_label: str | None = None  # the version that this client last committed
        self._former_label: str | None = None  # the version before the update in progress

    def start_over(self, timeout: float) -> None:
        self._open.timeout = self._admin.timeout = timeout
        self._marks, self._own_label, self._is_held = None, None, False
        self.has_hooks = None
        self.forget_label()

    def forget_label(self) -> None:
        """Has `version` stop looking for restarts, since another trainer may set the version."""
        self._labelled_marks = None

    def survey(self) -> None:
        """Reads what the server says of itself, and changes nothing."""
        self.model_info = self._read("/model_info", "model_path")
        self.arguments = self._read("/server_info", "tp_size")
        label = self.model_info.get("weight_version")
        marks = _marks_of(self.model_info, self.arguments)
        if (marks, label) != (self._marks, self._label):
            self.dialect = next(it for it in Dialect if not it.value or self._has(it.value))
            self.generation += 1
            self._own_label = None
        self._marks, self._label, self._former_label = marks, label, None

    def version(self) -> int | None:
        """The server's version, or None if it has restarted since `label`. It changes no state."""
        marks, model_info = self._labelled_marks, self._read("/model_info", "model_path")
        version = version_in(model_info.get("weight_version"))
        if marks and version is not None:  # --weight-version may have given it
            arguments = self._read("/server_info", "tp_size")
            return version if _marks_of(model_info, arguments) == marks else None
        return version

    def is_generating(self) -> bool | None:
        """None for releases before SGLang 1.0, which have no route that tells."""
        try:
            self._open.get("/ready")
        except NotImplementedError:
            return None
        except RefusalError as refusal:
            return False if refusal.status == 503 else None
        return True

    @property
    def process(self) -> str | None:
        """A text that identifies the server, since it holds the timings of the server's start."""
        return repr(self._marks) if self.arguments.get("startup_time") else None

    @property
    def ranks(self) -> int:
        """The number of workers in one pipeline stage."""
        return int(self.arguments["tp_size"])

    @property
    def stages(self) -> int:
        return int(self.arguments.get("pp_size", 1))

    @property
    def has_loader(self) -> bool:
        return LOADER in (self.arguments.get("custom_weight_loader") or ())

    @property
    def has_dummy_weights(self) -> bool:
        return self.arguments.get("load_format") == "dummy"

    @property
    def is_still_dummy(self) -> bool:
        """Whether it has dummy weights that no update has replaced."""
        return self.has_dummy_weights and (self._former_label or self._label) == "default"

    @property
    def may_lose_weights(self) -> bool:
        """Whether a memory release would lose the weights. SGLang does not report past releases."""
        arguments = self.arguments
        return bool(
            arguments.get("enable_memory_saver") and not arguments.get("enable_weights_cpu_backup")
        )

    @property
    def is_paused(self) -> bool:
        """The label tells a later trainer not to resume a server whose update has failed."""
        return self._is_held or self._label == INCOMPLETE

    @property
    def holds_last_version(self) -> bool:
        """Whether the server still has this client's last version. A restart makes it false."""
        return self._own_label is not None and self._label == self._own_label

    def pause(self, mode: Pause, timeout: float) -> None:
        """Uses `retract` to keep requests, because `in_place` would keep stale KV cache entries."""
        if mode == "abort" and not (self.has_hooks and self.dialect is Dialect.session):
            self._pause("abort")
        elif mode != "keep" and self.has_hooks:
            self._drain(mode, timeout)
        else:
            if mode == "wait":  # SGLang flushes only when it is idle
                self.flush(timeout)
            self._pause("retract")
        self.flush()  # a server that cannot flush should fail before any weight is overwritten
        self._former_label = self._label
        self._set_label(INCOMPLETE, aborts=mode == "abort")  # aborts any that the drain missed

    def hold(self) -> None:
        """Pauses the server until it has had a full update. It works without `survey`."""
        self._pause("abort")
        self._former_label = None
        self._set_label(INCOMPLETE)

    def resume(self) -> None:
        self._admin.post("/continue_generation", {})
        self._is_held = False

    def label(self, version: str) -> None:
        self._replace_incomplete(version)
        self._own_label, self._former_label, self._labelled_marks = version, None, self._marks

    def restore_label(self) -> None:
        if self._former_label is not None:
            self._replace_incomplete(self._former_label)

    def flush(self, timeout: float | None = None, *, aborts: bool = False) -> None:
        # Retries stop at half the timeout, so that the server's error is reported, not a timeout.
        deadline = time.monotonic() + (timeout or self._admin.timeout) / 2
        delay = _FIRST_RETRY_SECONDS
        while True:
            if aborts:  # each time, since a request for several samples sends them after its prompt
                self._admin.post("/abort_request", {"abort_all": True})
            try:
                self._admin.post("/flush_cache")
                return
            except RefusalError as refusal:
                if refusal.status != 400 or time.monotonic() > deadline:
                    raise
            time.sleep(delay)
            delay = min(1.5 * delay, _LAST_RETRY_SECONDS)

    def restore(self) -> None:
        if self.dialect is Dialect.session:
            self._begin("all")
        elif self.dialect is Dialect.slime:
            self.order("/post_process_weights", restore_weights_before_load=True)

    def post_process(self) -> None:
        if self.dialect is Dialect.session:
            self.order("/end_weight_update")
        elif self.dialect is Dialect.slime:
            self.order("/post_process_weights", post_process_quantization=True)

    def call_loader(self, payloads: Sequence[str]) -> None:
        """Calls weightcast's loader once in each worker, on the target model."""
        call = functools.partial(
            self.order,
            "/update_weights_from_tensor",
            blocks=True,
            serialized_named_tensors=list(payloads),
            load_format=LOADER,
            flush_cache=False,
        )
        if self.dialect is not Dialect.session:
            call(disable_draft_model=True)
            return
        try:
            call(selector="target")
        except EngineError as error:
            if "begin_weight_update" not in str(error):
                raise
            # Only a server's first call needs a session. This one leaves the target alone.
            self._begin("draft")
            try:
                call(selector="target")
            except EngineError:
                self.end_session()  # which packs the draft's layers again
                raise
            self.order("/end_weight_update", blocks=True)

    def tell(self, order: str | None, *, is_join: bool = False) -> bool | None:
        """Hands an order to the hooks, between two batches, by a route that waits for no request.

        Returns False if the hooks decline a join, or are not installed yet, and None if the route
        is missing. A server without the hooks logs the mark, but not the order.
        """
        body = {"server_args": {HOOKS: int(is_join)}, "rid": order}
        try:
            reply = self._admin.post("/set_internal_state", body, blocks=is_join)
        except NotImplementedError:
            reply = None
        except RefusalError as refusal:
            if refusal.status != 404:
                raise
            reply = None
        self.has_hooks = all(reply) if reply and isinstance(reply, list) else None
        return self.has_hooks

    def end_session(self) -> None:
        """Ends any session that a failed update left open, whose error the route may report."""
        if self.dialect is Dialect.session:
            with contextlib.suppress(EngineError):
                self.order("/end_weight_update", blocks=True)

    def order(self, route: str, *, blocks: bool = False, **body: object) -> None:
        """Posts to a route that answers with `success`."""
        reply = self._admin.post(route, body, blocks=blocks)
        if not isinstance(reply, Mapping) or reply.get("success") is not True:
            raise EngineError(f"{route} answered {reply!r}")

    def _pause(self, mode: str, **body: object) -> None:
        self._admin.post("/pause_generation", {"mode": mode, **body})
        self._is_held = True

    def _drain(self, mode: Pause, timeout: float) -> None:
        """Pauses as soon as the running requests have ended, while new ones wait.

        SGLang has no mode that waits, and its `abort` sleeps for a second if any request runs.
        """
        self._pause("in_place", rid=HOOKS)  # The hooks hide this pause from the scheduler.
        try:
            self.flush(timeout if mode == "wait" else None, aborts=mode == "abort")
        finally:
            self._pause("retract")  # for a request that was still being tokenised

    def _replace_incomplete(self, label: str) -> None:
        """A server that has restarted since its pause must not pass for holding a version."""
        if self._read("/model_info", "model_path").get("weight_version") != INCOMPLETE:
            raise EngineError("the server has restarted, or was given a version, since its pause")
        self._set_label(label)

    def _set_label(self, label: str, *, aborts: bool = False) -> None:
        self.order("/update_weight_version", new_version=label, abort_all_requests=aborts)
        self._label = label

    def _begin(self, selector: str) -> None:
        try:
            self.order("/begin_weight_update", blocks=selector == "draft", selector=selector)
        except EngineError as error:
            if "already open" not in str(error):
                raise
            self.end_session()
            self.order("/begin_weight_update", blocks=selector == "draft", selector=selector)

    def _read(self, route: str, key: str) -> Mapping[str, Any]:
        reply = self._open.get(route)
        if not isinstance(reply, Mapping) or key not in reply:
            raise EngineError(
                f"{route} answered without {key!r}; give the address of an SGLang server itself, "
                "and not that of a router"
            )
        return reply

    def _has(self, route: str) -> bool:
        """Probes for a route. A server rejects the GET, and a callable runs it with no effect."""
        try:
            reply = self._open.get(route)
        except NotImplementedError:
            return False
        except RefusalError as refusal:
            if refusal.status not in (401, 403, 404, 405):
                raise
            return refusal.status != 404
        return isinstance(reply, Mapping) and "success" in reply


def _marks_of(model_info: Mapping[str, Any], arguments: Mapping[str, Any]) -> list[object]:
    return [model_info["model_path"], *map(arguments.get, _RESTART_FIELDS)]
