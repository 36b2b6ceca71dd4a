"""Turns each request, however it ends, into spans and GenAI metrics."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from opentelemetry.context import Context
from prometheus_client import CollectorRegistry

from specfleet_runtime.server.telemetry.access import current_access, note_generation
from specfleet_runtime.server.telemetry.genai_metrics import GenAIMetrics
from specfleet_runtime.server.telemetry.request_record import RequestRecord
from specfleet_runtime.server.telemetry.spans import write_spans
from specfleet_serving.observability.otlp import Telemetry


class Recorder:
    def __init__(self, model: str, registry: CollectorRegistry, telemetry: Telemetry) -> None:
        self._telemetry = telemetry
        self._metrics = GenAIMetrics(model, registry, telemetry.meter)

    @contextmanager
    def track(self, headers: Mapping[str, str], arrived: float, *, is_chat: bool) -> Iterator[RequestRecord]:
        """Yields a record for the block to fill in. It is exported after the response has been sent."""
        record = RequestRecord(is_chat, headers, arrived, current_access.get().request_id)
        raised = None
        try:
            yield record
        except BaseException as error:
            raised = error
            raise
        finally:
            record.end(time.monotonic(), raised)
            note_generation(record)
            del raised  # Its traceback holds this frame, which would make a reference cycle.
            asyncio.get_running_loop().call_soon(self._export, record)

    def _export(self, record: RequestRecord) -> None:
        trace = write_spans(self._telemetry.tracer, record) if self._telemetry.enabled else Context()
        self._metrics.record(record, trace)
