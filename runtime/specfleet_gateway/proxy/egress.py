"""Sends requests to upstreams through Envoy's egress listener, which has the connection pools and does the TLS.

gRPC goes there as gRPC-Web, which Envoy translates. It has the same frames, with the trailers in the last one, so one
HTTP/1.1 client serves both protocols.
"""

import struct
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path

import aiohttp
from yarl import URL

from specfleet_gateway.envoy.config import BUFFER_BYTES, FAILURE_HEADER
from specfleet_gateway.limits import MAX_HEADER_BYTES, MAX_HEADERS
from specfleet_gateway.proxy.request import PreparedRequest
from specfleet_gateway.routing.upstream import Upstream
from specfleet_protocol.grpc.replies import to_http_status
from specfleet_protocol.resume.wire import continuation

_FRAME_HEADER = struct.Struct(">BI")  # flags and length
_TRAILERS_FLAG = 0x80


class UpstreamBroken(Exception):
    """The upstream took no connection, or its response ended too soon."""


class UpstreamResponse:
    """Its owner must close it."""

    def __init__(self, response: aiohttp.ClientResponse, is_grpc: bool) -> None:
        self.http_status = response.status
        self.headers = {name.lower(): value for name, value in response.headers.items()}
        self.trailers: dict[str, str] = {}  # Only gRPC has them.
        self._response = response
        self._is_grpc = is_grpc
        self._partial_frame = bytearray()
        if is_grpc:
            self.headers["content-type"] = "application/grpc"
            if "grpc-status" in self.headers:  # A call that fails at once has its trailers in its headers.
                self.trailers = self.headers

    @property
    def status(self) -> int:
        """Once a gRPC call has failed, this is the status that an HTTP request would have had."""
        grpc_status = self.trailers.get("grpc-status", "0")
        return self.http_status if grpc_status == "0" else int(to_http_status(grpc_status))

    @property
    def num_buffered_bytes(self) -> int:
        return len(self._partial_frame)

    async def read(self) -> bytes:
        """Returns the next part of the body, or nothing at its end. A part of a gRPC call is whole frames.

        It can be cancelled and called again without loss.
        """
        while True:
            try:
                chunk = await self._response.content.readany()
            except (aiohttp.ClientError, OSError):
                raise UpstreamBroken from None
            if not self._is_grpc:
                return chunk
            if not chunk and not self.trailers:
                raise UpstreamBroken
            frames = self._take_frames(chunk)
            if frames or not chunk:
                return frames

    def close(self) -> None:
        """The connection is kept only if the response was read to its end. Otherwise the upstream sees it close."""
        self._response.release()

    def _take_frames(self, chunk: bytes) -> bytes:
        buffer = self._partial_frame
        buffer += chunk
        end = 0
        while len(buffer) >= end + _FRAME_HEADER.size:
            flags, length = _FRAME_HEADER.unpack_from(buffer, end)
            start = end + _FRAME_HEADER.size
            if len(buffer) < start + length:
                break
            if flags & _TRAILERS_FLAG:
                lines = buffer[start : start + length].decode("latin-1").split("\r\n")
                self.trailers = {name: value for name, _, value in (line.partition(":") for line in lines) if name}
                break
            end = start + length
        frames = bytes(buffer[:end])
        del buffer[:end]
        return frames


class Egress:
    def __init__(self, socket_path: Path) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(str(socket_path), limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),  # Envoy has the timeouts.
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
            read_bufsize=BUFFER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            max_headers=MAX_HEADERS,
        )

    async def send(
        self, upstream: Upstream, request: PreparedRequest, extra_headers: Mapping[str, str], checkpoints: bytes = b""
    ) -> UpstreamResponse:
        """Returns once the response's headers have come. With `checkpoints`, it asks for the rest of a stream."""
        headers, body = await request.for_upstream(upstream)
        continuation_headers, body = continuation(request.path, body, checkpoints)
        path = request.path if request.is_grpc else upstream.url.path + request.path
        try:
            response = await self._session.request(
                "POST" if body else "GET",
                URL.build(scheme="http", host="envoy", path=path, encoded=True),
                headers={**headers, **extra_headers, **continuation_headers},
                data=aiohttp.BytesPayload(body) if body else None,
                allow_redirects=False,
            )
        except (aiohttp.ClientError, OSError):
            raise UpstreamBroken from None

        is_not_grpc = request.is_grpc and response.status != HTTPStatus.OK and "grpc-status" not in response.headers
        if FAILURE_HEADER in response.headers or is_not_grpc:
            response.release()
            raise UpstreamBroken
        return UpstreamResponse(response, request.is_grpc)

    async def close(self) -> None:
        await self._session.close()
