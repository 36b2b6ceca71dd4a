"""A client's request, made fit to pass on: checked, redacted, and rid of all that a target need not see."""

import asyncio
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

from pydantic_core import to_json

from specfleet_api.routes import Fallback
from specfleet_gateway.affinity import Prefixes, prefixes_of
from specfleet_gateway.envoy_config import TARGET_HEADER
from specfleet_gateway.redaction import Redacted, Redactor
from specfleet_gateway.targets import RELAYED, Target
from specfleet_protocol.errors import RequestError, quoted
from specfleet_protocol.wire import ANSWERING_PATHS, endpoint, is_compressed, read_request, write_request

CHAT, GRPC = "/v1/chat/completions", "/specfleet.v1.Inference/"
POSTED = (*ANSWERING_PATHS, "/tokenize", "/detokenize", f"{GRPC}Tokenize", f"{GRPC}Detokenize")
INLINE_BYTES = 2**16  # a larger body is read in a thread
MODELS = re.compile(r"/v1/models(/.+)?")
# No other header is passed on: a key travels under many names, and no redactor reads headers.
PASSED = ("accept", "user-agent", "grpc-timeout", "x-forwarded-proto")  # Envoy sets the last, and routes by it


@dataclass(frozen=True)
class Outgoing:
    path: str
    headers: Mapping[str, str]  # the client's
    body: bytes = b""  # never compressed
    fields: dict[str, Any] = field(default_factory=dict)
    redacted: Redacted | None = None

    @property
    def is_grpc(self) -> bool:
        return self.path.startswith(GRPC)

    @property
    def generates(self) -> bool:
        return self.path in ANSWERING_PATHS

    @property
    def streams(self) -> bool:
        return self.generates and (self.is_grpc or self.fields.get("stream") in (True, "true"))

    @property
    def authorization(self) -> str:
        return self.headers.get("authorization", "")

    def prefixes(self) -> Prefixes:
        """Cached prefixes are not shared between keys or salts, so neither is affinity."""
        return prefixes_of((self.authorization, to_json(self.fields.get("cache_salt"))), self._prompt())

    def _prompt(self) -> Iterator[bytes]:
        """As JSON, which is quick to write and serves for token ids too."""
        for name in ("tools", "documents", "messages", "prompt", "prompts", "prompt_token_ids"):
            if value := self.fields.get(name):
                yield from map(to_json, value if name == "messages" and isinstance(value, list) else [value])

    def to(self, target: Target) -> tuple[dict[str, str], bytes]:
        """The headers and the body."""
        headers, body = {name: self.headers[name] for name in PASSED if name in self.headers}, self.body
        if isinstance(target.spec, Fallback) and target.spec.model and body:
            body = write_request(self.path, self.fields | {"model": target.spec.model})
        if authorization := (target.key and f"Bearer {target.key}") if target.is_fallback else self.authorization:
            headers["authorization"] = authorization
        if target.is_fallback:
            headers |= RELAYED
        if self.is_grpc:
            headers |= {"content-type": "application/grpc", "te": "trailers", ":path": self.path}
        else:
            headers[":path"] = target.url.path + self.path
            if body:
                headers |= {"content-type": "application/json", "content-length": str(len(body))}
        return headers | {":authority": target.url.netloc, TARGET_HEADER: target.cluster(self.is_grpc)}, body


def path_of(headers: Mapping[str, str]) -> str:
    """Without the query, which no endpoint reads."""
    return endpoint(headers.get(":path", ""))


def check_endpoint(method: str, path: str) -> None:
    """Only what the redactor can read may pass, whatever else a target serves."""
    listing = MODELS.fullmatch(path) and ".." not in unquote(path)
    if not (listing or path in POSTED):
        raise RequestError(f"Not Found: {method} {quoted(path)}.", HTTPStatus.NOT_FOUND)
    if method != ("GET" if listing else "POST"):
        raise RequestError(f"Method Not Allowed: {method} {quoted(path)}.", HTTPStatus.METHOD_NOT_ALLOWED)


async def prepare(headers: Mapping[str, str], body: bytes, redactor: Redactor | None) -> Outgoing:
    path = path_of(headers)
    if path not in POSTED:
        return Outgoing(path, headers)
    if not body:
        raise RequestError("The request has no body.")
    if redactor:
        redacted = await redactor.redact(path, headers, body)
        return Outgoing(path, headers, redacted.body, redacted.request, redacted)
    compressed = is_compressed(headers, body)

    def read() -> Outgoing:
        fields = read_request(path, headers, body)
        return Outgoing(path, headers, write_request(path, fields) if compressed else body, fields)

    return await asyncio.to_thread(read) if compressed or len(body) > INLINE_BYTES else read()
