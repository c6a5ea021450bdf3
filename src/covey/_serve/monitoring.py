"""`/health` and `/metrics`. Counters are this server's own, and gauges are the whole store's."""

import asyncio
import itertools
from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, Metric
from starlette.requests import Request
from starlette.responses import Response

from covey import _clock
from covey._errors import UsageError
from covey._runtime import StoreError
from covey._runtime import operations as op
from covey._serve.access import Access
from covey._serve.drives import CLIENT_PATIENCE, RunStop
from covey._serve.server import Server
from covey._serve.wire import Endpoint, as_json

_STOPPED = ("completed", "failed", "cancelled", "waiting")
_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)


class Monitor:
    def __init__(self, server: Server) -> None:
        self._server, self._store = server, server.served.store
        # Its own registry, so that it never clashes with the application's or another app's.
        self._registry = registry = prometheus.CollectorRegistry()

        def counter(name: str, about: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"covey_{name}", about, labels, registry=registry)

        def gauge(name: str, about: str, *labels: str) -> prometheus.Gauge:
            return prometheus.Gauge(f"covey_{name}", about, labels, registry=registry)

        self._stops = counter("runs_stopped", "Runs that ended or began to wait", "group", "status")
        self._tokens = counter("tokens", "Tokens used", "group", "direction")
        self._cost = counter("cost_dollars", "The cost of models whose price is known", "group")
        self._seconds = prometheus.Histogram(
            *("covey_run_seconds", "From a request or an answer until the run stops", ["group"]),
            buckets=_SECONDS,
            registry=registry,
        )
        self._unfinished = gauge("runs", "Unfinished runs in the store", "group", "status")
        self._oldest = gauge("oldest_wait_seconds", "The longest wait for a person", "group")
        self._store_up = gauge("store_up", "Whether the store answered this scrape")
        active = gauge("runs_active", "Runs that count towards this server's --max-runs")
        active.set_function(lambda: len(server.drives.active))
        registry.register(self)
        for group, status in itertools.product(server.served.targets, _STOPPED):
            self._stops.labels(group, status)
        server.drives.on_stop.append(self._count)

    def collect(self) -> Iterator[Metric]:
        failures = self._store.store_failures
        yield CounterMetricFamily("covey_store_errors", "Calls to the store that failed", failures)

    def _count(self, stop: RunStop) -> None:
        group = stop.group.name
        self._stops.labels(group, stop.status).inc()
        if stop.seconds:
            self._seconds.labels(group).observe(stop.seconds)
        self._tokens.labels(group, "input").inc(stop.used.input_tokens)
        self._tokens.labels(group, "output").inc(stop.used.output_tokens)
        self._cost.labels(group).inc(stop.used.cost)

    def endpoints(self) -> list[Endpoint]:
        about = "Whether the server can take runs"
        return [
            Endpoint("GET", "/health", self.health, about, None, dict, open_to="anyone"),
            Endpoint("GET", "/metrics", self.metrics, "Metrics for Prometheus", None, str),
        ]

    async def health(self, request: Request, access: Access) -> Response:
        if self._server.drives.stopping:
            return as_json({"status": "stopping"}, 503)
        try:
            async with asyncio.timeout(CLIENT_PATIENCE):
                await self._server.served.runs.find("health")
        except (StoreError, UsageError, TimeoutError):
            return as_json({"status": "no store"}, 503)
        return as_json({"status": "ok"})

    async def metrics(self, request: Request, access: Access) -> Response:
        try:
            async with asyncio.timeout(CLIENT_PATIENCE):
                counts = await self._store.apply(op.CountUnfinished())
        except (StoreError, TimeoutError):
            counts = None
        self._store_up.set(counts is not None)
        self._unfinished.clear()
        self._oldest.clear()
        # What is not known is left out, as on Temporal, and never given as 0.
        if counts is not None and self._store is self._server.served.runs:
            self._set_gauges(counts)
        text = prometheus.generate_latest(self._registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    def _set_gauges(self, counts: list[tuple[str, str, int, float]]) -> None:
        now, found = _clock.now(), {(group, status): rest for group, status, *rest in counts}
        for group in self._server.served.targets:
            self._unfinished.labels(group, "running").set(found.get((group, "running"), [0])[0])
            waiting, since = found.get((group, "waiting"), (0, now))
            self._unfinished.labels(group, "waiting").set(waiting)
            self._oldest.labels(group).set(max(0, now - since))
