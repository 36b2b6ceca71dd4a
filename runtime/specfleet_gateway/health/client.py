"""The HTTP client for health checks and probes.

These requests bypass Envoy. Inside it, they would hide an upstream's failures from its statistics, or add to them.
"""

import ssl
from dataclasses import dataclass
from typing import Any

import aiohttp

from specfleet_gateway.routing.upstream import RELAYED_HEADER, Upstream
from specfleet_protocol.openai import CHAT_PATH, COMPLETIONS_PATH
from specfleet_protocol.request_id import REQUEST_ID_HEADER, make_probe_id

# UnicodeError is raised for a host that is not a valid name, such as a..b.
CONNECTION_ERRORS = (aiohttp.ClientError, OSError, UnicodeError)
# A timeout that fires this late shows that the gateway's own event loop was stalled, and says nothing of the upstream.
EVENT_LOOP_STALL_SECONDS = 0.25


@dataclass
class ProbeTemplate:
    """The key, model and API that the backends last accepted, so that they accept a probe too. It holds no prompt."""

    authorization: str = ""
    model: str = ""
    is_chat: bool = False
    previous_authorization: str | None = None  # the last one that differs from `authorization`

    def update(self, authorization: str, model: str, is_chat: bool) -> None:
        if self.authorization and authorization != self.authorization:
            self.previous_authorization = self.authorization
        self.authorization = authorization
        self.model = model
        self.is_chat = is_chat

    @property
    def authorizations(self) -> set[str]:
        return {self.authorization, self.previous_authorization or self.authorization}

    @property
    def path(self) -> str:
        return CHAT_PATH if self.is_chat else COMPLETIONS_PATH

    @property
    def body(self) -> dict[str, Any]:
        body: dict[str, Any] = {"max_tokens": 1}
        if self.is_chat:
            body["messages"] = [{"role": "user", "content": "Hello"}]
        else:
            body["prompt"] = "Hello"
        if self.model:
            body["model"] = self.model
        return body


class UpstreamClient:
    def __init__(self, session: aiohttp.ClientSession, trusted: ssl.SSLContext, probe_template: ProbeTemplate) -> None:
        self.probe_template = probe_template
        self._session = session
        self._trusted = trusted

    async def request(
        self, upstream: Upstream, url: str, authorization: str = "", body: object = None
    ) -> aiohttp.ClientResponse:
        headers = {REQUEST_ID_HEADER: make_probe_id()}
        if authorization:
            headers["Authorization"] = authorization
        if upstream.is_fallback:
            headers[RELAYED_HEADER] = "1"

        trust = upstream.pins or self._trusted
        method = "POST" if body else "GET"
        return await self._session.request(method, url, json=body, headers=headers, ssl=trust, allow_redirects=False)
