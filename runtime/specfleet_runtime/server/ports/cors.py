"""Lets pages of the allowed origins call the HTTP API. A key travels in a header, so cookies are never allowed."""

from collections.abc import Collection
from http import HTTPStatus

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from specfleet_api.origins import ANY_ORIGIN
from specfleet_protocol import cors


class CorsPolicy:
    def __init__(self, allowed_origins: Collection[str]) -> None:
        self._allowed_origins = allowed_origins

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """It must come before the key's check, since a browser sends no key with a preflight."""
        is_preflight = request.method == hdrs.METH_OPTIONS and hdrs.ACCESS_CONTROL_REQUEST_METHOD in request.headers
        if not (is_preflight and self._allowed_origin(request)):
            return await handler(request)

        # SDKs add many headers of their own, and a wildcard would not cover Authorization.
        requested_headers = request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, "")
        headers = {
            hdrs.ACCESS_CONTROL_ALLOW_METHODS: cors.ALLOWED_METHODS,
            hdrs.ACCESS_CONTROL_ALLOW_HEADERS: requested_headers if _can_echo(requested_headers) else "",
            hdrs.ACCESS_CONTROL_MAX_AGE: cors.PREFLIGHT_MAX_AGE,
        }
        return web.Response(status=HTTPStatus.OK, headers=headers)

    async def on_response_prepare(self, request: web.Request, response: web.StreamResponse) -> None:
        """Errors get these headers too, or a page could not read why it was refused."""
        response.headers.add(hdrs.VARY, hdrs.ORIGIN)
        origin = self._allowed_origin(request)
        if origin:
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = origin
            response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = cors.EXPOSED_HEADERS

    def _allowed_origin(self, request: web.Request) -> str | None:
        origin = request.headers.get(hdrs.ORIGIN, "")
        is_allowed = origin in self._allowed_origins or ANY_ORIGIN in self._allowed_origins
        return origin if is_allowed and _can_echo(origin) else None


def _can_echo(value: str) -> bool:
    return value.isascii() and value.isprintable()
