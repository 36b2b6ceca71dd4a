"""Reads and parses a request's body, under the request's lease on memory."""

import asyncio
import sys
from collections.abc import Callable
from typing import TypeVar

from aiohttp import web

from specfleet_protocol.errors import RequestError
from specfleet_protocol.http_endpoint import Json
from specfleet_protocol.limits import MAX_BODY_BYTES, UPLOAD_SECONDS, body_too_large, upload_too_slow
from specfleet_protocol.validation.json_text import parse_json_body, parsed_size
from specfleet_serving.resources.memory_budget import MemoryLease
from specfleet_serving.resources.offload import decompress_body, run_parser
from specfleet_serving.transport.connections import mark_consumed, waiting_for_client

T = TypeVar("T")


async def read_body(http: web.Request, lease: MemoryLease, extra_bytes: int = 0) -> bytes:
    """Returns the body, decompressed. As it is sent, it may be over the limit by `extra_bytes`."""
    max_bytes = MAX_BODY_BYTES + extra_bytes
    if (http.content_length or 0) > max_bytes:
        raise body_too_large()
    try:
        with lease.waiting(), waiting_for_client(http):
            async with asyncio.timeout(UPLOAD_SECONDS):
                body = await _upload(http, lease, max_bytes)
    except TimeoutError:
        raise upload_too_slow() from None
    except (web.RequestPayloadError, ConnectionError):
        raise RequestError("The body is cut short.") from None
    encoding = http.headers.get("Content-Encoding")
    if encoding:
        body = await decompress_body(http.path, {"content-encoding": encoding}, body)
        lease.grow(len(body))
    return body


async def _upload(http: web.Request, lease: MemoryLease, max_bytes: int) -> bytes:
    chunks: list[bytes] = []
    size = 0
    try:
        async for chunk in http.content.iter_any():
            mark_consumed(http, len(chunk))
            size += len(chunk)
            if size > max_bytes:
                raise body_too_large()
            lease.grow(sys.getsizeof(chunk))
            chunks.append(chunk)
        return b"".join(chunks)
    finally:
        chunks.clear()  # An error's traceback may keep this frame for longer than the lease lasts.


async def parse_body(body: bytes, convert: Callable[[Json], T], lease: MemoryLease) -> T:
    request, size = await run_parser(len(body), lambda: (convert(parse_json_body(body)), parsed_size(body)))
    lease.grow(size)
    return request
