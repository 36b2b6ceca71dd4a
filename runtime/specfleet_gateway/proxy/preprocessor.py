"""Decompresses, parses and redacts a client's request. Long work goes to threads, so other streams keep flowing."""

import asyncio
import re
from collections.abc import Hashable, Mapping
from dataclasses import replace
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote
from weakref import WeakValueDictionary

from pydantic_core import to_json

from specfleet_gateway.metrics import GatewayMetrics
from specfleet_gateway.proxy.request import PreparedRequest
from specfleet_gateway.redaction import Redactor
from specfleet_gateway.routing.prefix_affinity import hash_prefixes
from specfleet_protocol.errors import RequestError, quoted
from specfleet_protocol.openai import TOKENIZER_INFO_PATH
from specfleet_protocol.validation.json_text import parsed_size
from specfleet_protocol.wire import POST_PATHS, is_compressed, may_have_grammar, prompt_parts, read_request
from specfleet_serving.resources.memory_budget import MemoryLease
from specfleet_serving.resources.offload import HUGE_BYTES, decompress_body, run_parser

MAX_LIGHT_REQUEST_BYTES = 2**10

_MODELS_PATH = re.compile(r"/v1/models(/.+)?")


def request_path(headers: Mapping[str, str]) -> str:
    """The path without its query, which no endpoint reads."""
    return headers.get(":path", "").partition("?")[0]


def check_endpoint(method: str, path: str) -> None:
    """Only the endpoints that the redactor can read are let through, whatever else an upstream serves."""
    is_models_path = _MODELS_PATH.fullmatch(path) and ".." not in unquote(path)
    is_get_path = is_models_path or path == TOKENIZER_INFO_PATH
    if not is_get_path and path not in POST_PATHS:
        raise RequestError(f"Not Found: {method} {quoted(path)}.", HTTPStatus.NOT_FOUND)
    allowed_method = "GET" if is_get_path else "POST"
    if method != allowed_method:
        raise RequestError(f"Method Not Allowed: {method} {quoted(path)}.", HTTPStatus.METHOD_NOT_ALLOWED)


class RequestPreprocessor:
    def __init__(self, redactor: Redactor | None, metrics: GatewayMetrics) -> None:
        self._redactor = redactor
        self._metrics = metrics
        self._huge_body_locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()  # by caller

    async def prepare(self, headers: Mapping[str, str], body: bytes, lease: MemoryLease) -> PreparedRequest:
        """Grows `lease` to cover the body once it is decompressed and redacted."""
        path = request_path(headers)
        if path not in POST_PATHS:
            return PreparedRequest(path, headers)
        if not body:
            raise RequestError("The request has no body.")

        if is_compressed(path, headers, body):
            body = await decompress_body(path, headers, body)
            lease.cover(len(body))

        if not self._redactor:
            request = await run_parser(len(body), lambda: _build_request(path, headers, body, read_request(path, body)))
        elif len(body) > HUGE_BYTES:
            # Parsed fields take far more memory than bytes. So a caller's huge bodies wait for each other as bytes,
            # where otherwise they would fill the budget together and be refused.
            async with self._huge_body_locks.setdefault(lease.caller, asyncio.Lock()):
                request = await self._redact(self._redactor, path, headers, body, lease)
        else:
            request = await self._redact(self._redactor, path, headers, body, lease)

        lease.cover(len(request.body))
        return request

    async def _redact(
        self, redactor: Redactor, path: str, headers: Mapping[str, str], body: bytes, lease: MemoryLease
    ) -> PreparedRequest:
        # The redactor holds the parsed fields between its steps, so they count until it has finished.
        size_before = lease.size
        fields_bytes = await run_parser(len(body), lambda: parsed_size(body))
        lease.grow(min(fields_bytes, lease.largest_size - size_before))

        redacted = await redactor.redact(path, headers, body)
        for entity_type, count in redacted.found.items():
            self._metrics.redactions.labels(entity_type).inc(count)
        request = await run_parser(len(body), lambda: _build_request(path, headers, redacted.body, redacted.request))

        lease.resize(size_before)
        return replace(request, placeholder_values=redacted.values)


def _build_request(path: str, headers: Mapping[str, str], body: bytes, fields: dict[str, Any]) -> PreparedRequest:
    request = PreparedRequest(path, headers, body)
    if not request.is_generation:
        return request

    model = fields.get("model")
    # A pod does not share cached prefixes between keys or salts, so they do not share affinity either.
    tenant = (request.authorization, to_json(fields.get("cache_salt")))
    return replace(
        request,
        model=model if isinstance(model, str) else "",
        is_streaming=request.is_grpc or fields.get("stream") in (True, "true"),
        is_light=len(body) <= MAX_LIGHT_REQUEST_BYTES and not may_have_grammar(fields),
        # JSON is quick to write, and serves for token ids too.
        prefixes=hash_prefixes(tenant, map(to_json, prompt_parts(path, fields))),
    )
