"""Exports metrics of this process's updates through prometheus_client. See docs/monitoring.md."""

from __future__ import annotations

import contextlib
import re
import weakref
from collections.abc import Iterator

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram
    from prometheus_client.core import GaugeMetricFamily, Metric
except ImportError as missing:
    raise ImportError(
        "weightcast.prometheus needs prometheus_client; run: pip install prometheus-client"
    ) from missing

from weightcast import ClosedError, Error, Report, _errors, _monitor
from weightcast._text import without_secrets

__all__ = ["enable"]

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)
_ERRORS = [it for it in vars(_errors).values() if isinstance(it, type) and issubclass(it, Error)]
_ENGINE_LABELS = ("broadcaster", "engine", "server")
_AFTER_SCHEME = re.compile(r"(?<=://)\S*")

_enabled: weakref.WeakSet[CollectorRegistry] = weakref.WeakSet()


def enable(registry: CollectorRegistry = REGISTRY) -> None:
    """Adds weightcast's metrics to `registry`. It starts no server, and twice is harmless.

    They cover every attachment and Broadcaster of which this process is the first trainer rank,
    whether it was made before or after this call. Updates are counted from this call on.
    """
    if registry not in _enabled:
        collector = _Collector()
        registry.register(collector)
        _monitor.listeners.append(collector.record)
        _enabled.add(registry)


class _Collector:
    """Counts updates as they end, and reads the engines' state at each scrape."""

    def __init__(self) -> None:
        self._counted = own = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"weightcast_{name}_total", text, labels, registry=own)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"weightcast_{name}_seconds", text, buckets=_SECONDS, registry=own)

        self._updates = counter("updates", "Updates that succeeded.")
        self._failures = counter("update_failures", "Updates that raised, by class.", "error")
        self._drops = counter("engine_drops", "Engines that an update went on without.")
        self._sent = counter("busiest_rank_sent_bytes", "The most that a rank sent, summed.")
        self._received = counter("busiest_rank_received_bytes", "The most that a rank got, summed.")
        self._duration = histogram("update_duration", "How long an update took.")
        self._pause = histogram("pause_duration", "How long an update paused generation.")
        self._transfer = histogram("transfer_duration", "How long an update's transfer took.")
        self._last = Gauge(
            "weightcast_last_update_timestamp_seconds",
            "When an update last succeeded.",
            registry=own,
        )
        for name in [*(it.__name__ for it in _ERRORS), "other"]:
            self._failures.labels(name)  # `increase()` would miss a series' first failure

    def record(self, outcome: Report | BaseException) -> None:
        if isinstance(outcome, BaseException):
            classes = (it.__name__ for it in type(outcome).__mro__ if it in _ERRORS)
            self._failures.labels(next(classes, "other")).inc()
            return
        self._updates.inc()
        self._drops.inc(len(outcome.dropped))
        self._sent.inc(outcome.bytes_sent_max)
        self._received.inc(outcome.bytes_received_max)
        self._duration.observe(outcome.seconds)
        self._pause.observe(outcome.pause_seconds)
        self._transfer.observe(outcome.phases.transfer)
        self._last.set_to_current_time()

    def collect(self) -> Iterator[Metric]:
        yield from self._counted.collect()
        yield from _engine_metrics()


def _engine_metrics() -> list[Metric]:
    """They are made anew each time, so an engine that has been removed leaves no series."""
    up = GaugeMetricFamily(
        "weightcast_engine_up", "Whether the engine is connected.", labels=_ENGINE_LABELS
    )
    version = GaugeMetricFamily(
        "weightcast_engine_version", "The version that the engine holds.", labels=_ENGINE_LABELS
    )
    for number, monitor in _monitor.watched_jobs().items():
        fleet = None
        with contextlib.suppress(ClosedError):
            fleet = monitor.fleet()
        if fleet is None:
            continue
        connected = [*fleet.current, *fleet.waiting]
        for engine, name in (monitor.list_servers() or dict.fromkeys(connected, "")).items():
            labels = [str(number), str(engine), _label_for(name)]
            up.add_metric(labels, float(engine in connected))
            if fleet.version is not None and engine in fleet.current:
                version.add_metric(labels, fleet.version)
    return [up, version]


def _label_for(name: str) -> str:
    """Removes the parts of a URL that may be secret. prometheus_client escapes the rest."""
    name = _AFTER_SCHEME.sub(lambda it: without_secrets(it[0]), name)
    return name.encode(errors="backslashreplace").decode()  # a lone surrogate would fail the scrape
