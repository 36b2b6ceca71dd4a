"""One request in flight. The engine's outputs are pushed in and never wait for whoever reads the text."""

import asyncio
from collections.abc import AsyncIterator

from specfleet_protocol.errors import RequestError
from specfleet_protocol.responses import Delta, FinishReason
from specfleet_runtime.engine.messages import Output, Submit
from specfleet_runtime.server.text import Detokenizer, StopStrings


class Generation:
    def __init__(self, submit: Submit, detokenizer: Detokenizer, stops: StopStrings, arrived: float) -> None:
        self.id = submit.id
        self.prompt_tokens = len(submit.prompt)
        self.completion_tokens = 0
        self.finish: FinishReason | None = None
        # On the monotonic clock.
        self.arrived = arrived
        self.first_delivery: float | None = None
        self.last_delivery = arrived
        self._stop_tokens = submit.stop_tokens
        self._detokenizer = detokenizer
        self._stops = stops
        self._unread: list[str] = []
        self._error: RequestError | None = None
        self._changed = asyncio.Event()
        self._ended = asyncio.Event()

    def take(self, output: Output) -> int:
        """Returns how many tokens belong to the answer: those after a stop string do not, whatever K was."""
        taken, text = 0, ""
        for token in output.tokens:
            taken += 1
            if token not in self._stop_tokens:
                text += self._stops.push(self._detokenizer.push(token))
            if self._stops.stopped:
                break
        if output.finish and not self._stops.stopped:
            text += self._stops.push(self._detokenizer.flush()) + self._stops.flush()
        self.completion_tokens += taken
        self.finish = "stop" if self._stops.stopped else output.finish
        if text or self.finish:
            self._unread.append(text)
            self._changed.set()
        if self.finish:
            self._ended.set()
        return taken

    def fail(self, error: RequestError) -> None:
        self._error = error
        self._changed.set()
        self._ended.set()

    async def whole(self) -> Delta:
        await self._ended.wait()
        return self._read()

    async def __aiter__(self) -> AsyncIterator[Delta]:
        """A reader that falls behind gets fewer, longer deltas."""
        while True:
            await self._changed.wait()
            yield (delta := self._read())
            if delta.finish:
                return

    def _read(self) -> Delta:
        if self._error:
            raise self._error
        text = "".join(self._unread)
        self._unread.clear()
        self._changed.clear()
        return Delta(text, self.finish, self.prompt_tokens, self.completion_tokens)
