"""Spans and metrics over OTLP, for the runtime and the gateway alike. Nothing is sent unless a collector is named.

The SDK exports from threads of its own, and drops the oldest spans when its queue is full. What it lacks is added
here: a bound on what it logs and on how long it holds up an exit.
"""

import logging
import math
import os
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

# The GenAI conventions are not yet stable, so our names follow this version of them.
SCHEMA = "https://opentelemetry.io/schemas/1.41.0"
SCOPE = "specfleet"
REQUEST_ID_ATTRIBUTE = "specfleet.request_id"
FLUSH_SECONDS = 1
SDK_WARNING_INTERVAL_SECONDS = 300
PROTOCOLS = {"http/protobuf": "http", "grpc": "grpc"}
EXPORTERS = {"traces": ("trace_exporter", "OTLPSpanExporter"), "metrics": ("metric_exporter", "OTLPMetricExporter")}

log = logging.getLogger(__name__)
_W3C = TraceContextTextMapPropagator()


class Telemetry:
    """`tracer` and `meter` do nothing while they have no collector. Arguments override the `OTEL_*` variables."""

    def __init__(self, service: str, endpoint: str | None = None, trace_ratio: float | None = None) -> None:
        sdk_log = logging.getLogger("opentelemetry")
        sdk_log.handlers = [_SdkWarningHandler(logging.WARNING)]
        sdk_log.propagate = False

        self.tracer: trace.Tracer = trace.NoOpTracer()
        self.meter: metrics.Meter = metrics.NoOpMeter(SCOPE)
        self._providers: list[TracerProvider | MeterProvider] = []
        self._trace_ratio = trace_ratio

        defaults = {"service.name": service, "service.instance.id": str(uuid.uuid4())}
        self._resource = Resource.create(defaults).merge(OTELResourceDetector().detect())
        self._start("traces", endpoint, self._start_tracing)
        self._start("metrics", endpoint, self._start_metrics)

    @property
    def enabled(self) -> bool:
        return bool(self._providers)

    def close(self) -> None:
        """Sends what is left, if the collector takes it within `FLUSH_SECONDS`."""
        deadline = time.monotonic() + FLUSH_SECONDS
        threads = [threading.Thread(target=provider.shutdown, daemon=True) for provider in self._providers]
        self._providers = []
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _start(self, signal: str, endpoint: str | None, start_provider: Callable[[Any], None]) -> None:
        """A cluster often sets these variables for every pod, so one that is wrong must not stop a model serving."""
        try:
            exporter = _create_exporter(signal, endpoint)
            if exporter:
                start_provider(exporter)
        except (ValueError, OSError) as error:
            log.warning("No %s will be exported: %s", signal, error)

    def _start_tracing(self, exporter: Any) -> None:
        sampler = None if self._trace_ratio is None else ParentBasedTraceIdRatio(self._trace_ratio)
        provider = TracerProvider(sampler, self._resource, shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(exporter))
        self.tracer = provider.get_tracer(SCOPE, schema_url=SCHEMA)
        self._providers.append(provider)

    def _start_metrics(self, exporter: Any) -> None:
        provider = MeterProvider([PeriodicExportingMetricReader(exporter)], self._resource, shutdown_on_exit=False)
        self.meter = provider.get_meter(SCOPE, schema_url=SCHEMA)
        self._providers.append(provider)


def extract_trace_context(headers: Mapping[str, str]) -> Context:
    """The caller's span, by W3C's `traceparent` and `tracestate`. A malformed one counts as none."""
    return _W3C.extract(headers, Context())


def trace_headers(span: trace.Span) -> dict[str, str]:
    """The headers that make the next server's spans the children of this one."""
    headers: dict[str, str] = {}
    _W3C.inject(headers, trace.set_span_in_context(span))
    return headers


def _create_exporter(signal: str, endpoint: str | None) -> Any:
    """`signal` is "traces" or "metrics". Returns None if it is not to be exported."""
    wanted = (os.environ.get(f"OTEL_{signal.upper()}_EXPORTER") or "otlp").lower()
    disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if disabled or "otlp" not in wanted or not (endpoint or _setting(signal, "ENDPOINT")):
        return None

    protocol = _setting(signal, "PROTOCOL") or "http/protobuf"
    if protocol not in PROTOCOLS:
        raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}; use {' or '.join(PROTOCOLS)}.")
    if endpoint and protocol != "grpc":
        endpoint = f"{endpoint.rstrip('/')}/v1/{signal}"

    module_name, class_name = EXPORTERS[signal]
    module = import_module(f"opentelemetry.exporter.otlp.proto.{PROTOCOLS[protocol]}.{module_name}")
    return getattr(module, class_name)(endpoint)


def _setting(signal: str, name: str) -> str:
    for_signal = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}")
    for_all = os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    return (for_signal or for_all).strip()


class _SdkWarningHandler(logging.Handler):
    """Passes on one of the SDK's warnings in a while. It has one for every retry and every span that it drops."""

    _last_logged = -math.inf

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith("opentelemetry.trace"):
            return  # These are about a client's headers, and quote them.
        if time.monotonic() - self._last_logged < SDK_WARNING_INTERVAL_SECONDS:
            return
        self._last_logged = time.monotonic()

        message = record.getMessage()
        if record.name.startswith("opentelemetry.util"):  # These quote the collector's credentials.
            message = "OTEL_EXPORTER_OTLP_HEADERS must be name=value,name=value."
        log.warning("Telemetry (at most one such line in %d s): %s", SDK_WARNING_INTERVAL_SECONDS, message)
