"""A request's trace. It is written from recorded times once the request has ended, so it adds nothing to a token."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from opentelemetry.context import Context
from opentelemetry.trace import SpanKind, StatusCode, Tracer, set_span_in_context

from specfleet_protocol.request import GenerationRequest
from specfleet_runtime.server.outputs.output_processor import CompletionState
from specfleet_runtime.server.telemetry.genai_metrics import ERROR, RISK, common_attributes
from specfleet_runtime.server.telemetry.request_record import RequestRecord
from specfleet_serving.observability.access_log import CANCELLED
from specfleet_serving.observability.otlp import REQUEST_ID_ATTRIBUTE, extract_trace_context

# A request may have 256 completions, whose spans would hold up every stream while they were written.
MAX_TRACED_COMPLETIONS = 8
# Only numbers are exported. Stop strings and the like are the user's text.
TRACED_OPTIONS = ("temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty", "seed")
MAX_ATTRIBUTE = 2**63 - 1  # A larger integer would make the exporter drop the attribute, or its whole batch.

Attributes = dict[str, Any]


class _PhaseSpan(NamedTuple):
    name: str
    start: float
    end: float
    attributes: Attributes


def write_spans(tracer: Tracer, record: RequestRecord) -> Context:
    """Returns the context of the request's own span."""
    clock_offset_ns = time.time_ns() - time.monotonic_ns()

    def to_wall_ns(monotonic_seconds: float) -> int:
        return clock_offset_ns + round(monotonic_seconds * 1e9)

    span = tracer.start_span(
        f"{record.operation} {record.model}".strip(),
        extract_trace_context(record.headers),
        SpanKind.SERVER,
        common_attributes(record.operation, record.model),
        start_time=to_wall_ns(record.arrived),
    )
    context = set_span_in_context(span)
    if not span.is_recording():
        return context

    span.set_attribute(REQUEST_ID_ATTRIBUTE, record.request_id)
    if record.request:
        span.set_attributes(_request_attributes(record.request))
    span.set_attributes(_without_none(_response_attributes(record)))
    if record.error and record.error != CANCELLED:
        span.set_status(StatusCode.ERROR)  # It has no description, since an error's message may quote the request.

    for index, completion in enumerate(record.completions[:MAX_TRACED_COMPLETIONS]):
        for phase in _phases(record, completion):
            attributes = _without_none({"specfleet.answer.index": index} | phase.attributes)
            child = tracer.start_span(phase.name, context, attributes=attributes, start_time=to_wall_ns(phase.start))
            child.end(to_wall_ns(phase.end))
    span.end(to_wall_ns(record.ended))
    return context


def _without_none(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}


def _request_attributes(request: GenerationRequest) -> Attributes:
    options = {name: getattr(request.sampling, name) for name in TRACED_OPTIONS if name in request.explicit_options}
    if "stream" in request.explicit_options:
        options["stream"] = request.streaming.enabled
    options["max_tokens"] = request.sampling.max_tokens
    options["choice.count"] = request.sampling.n
    return {f"gen_ai.request.{name}": value for name, value in _without_none(options).items() if value <= MAX_ATTRIBUTE}


def _response_attributes(record: RequestRecord) -> Attributes:
    outcome: Attributes = {ERROR: record.error or None}
    if not record.collector or record.first_token_time is None:
        return outcome
    usage = record.collector.usage()
    finished = [completion for completion in record.completions if completion.finish_reason]
    risks = [completion.risk.score for completion in finished if completion.risk.score is not None]
    return outcome | {
        "gen_ai.response.id": record.response_id or None,
        "gen_ai.response.model": record.model,
        "gen_ai.response.finish_reasons": [completion.finish_reason for completion in finished] or None,
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        RISK.name: max(risks, default=None),
    }


def _phases(record: RequestRecord, completion: CompletionState) -> Iterator[_PhaseSpan]:
    """The engine reports the time in its queue with the first token, so a completion with none counts as queued."""
    first_token = completion.first_delivery
    if first_token is None:
        yield _PhaseSpan("queue", record.submitted, record.ended, {})
        return
    scheduled = min(record.submitted + completion.queue_seconds, first_token)
    last_token = completion.last_delivery if completion.finish_reason else record.ended
    usage = completion.usage
    prefill = {"specfleet.tokens": usage.prompt_tokens, "specfleet.cached_tokens": usage.cached_tokens}
    decode = {"specfleet.tokens": usage.completion_tokens, RISK.name: completion.risk.score}
    yield _PhaseSpan("queue", record.submitted, scheduled, {})
    yield _PhaseSpan("prefill", scheduled, first_token, prefill)
    yield _PhaseSpan("decode", first_token, last_token, decode)
