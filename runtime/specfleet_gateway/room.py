"""Bounds the bytes of the bodies that a gateway holds. Envoy keeps each one, for retries, until its answer ends."""

from http import HTTPStatus

from specfleet_protocol.errors import RequestError


class Room:
    def __init__(self, size: int) -> None:
        self._size = size
        self._held: dict[str, int] = {}  # by request
        self.used = 0

    def hold(self, id: str, size: int) -> None:
        """Its body has come to `size`. It must leave as much free, so large ones never shut small ones out."""
        if (more := size - self._held.get(id, 0)) <= 0:
            return
        if self.used + more + size > self._size:
            message = "The gateway holds too many large requests to take this one. Try again."
            raise RequestError(message, HTTPStatus.TOO_MANY_REQUESTS, code="gateway_full")
        self._held[id] = size
        self.used += more

    def release(self, id: str) -> None:
        self.used -= self._held.pop(id, 0)
