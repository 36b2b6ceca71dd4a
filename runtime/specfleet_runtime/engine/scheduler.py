"""Continuous batching: every running request decodes in each step, and prompts fill the rows that are left."""

import time
from collections import OrderedDict
from dataclasses import dataclass, field

from specfleet_api.stats import EngineStats
from specfleet_kernels.interface import PAGE, SPAN
from specfleet_runtime.engine.messages import Finish, Output, Speculate, Submit
from specfleet_runtime.engine.pages import Pages
from specfleet_runtime.models.decoder import Limits
from specfleet_runtime.runner.plan import Admission, Decode, Plan, Prefill, Result


@dataclass
class _Request:
    order: Submit
    arrived: float = field(default_factory=time.monotonic)
    queue_seconds: float | None = None
    answer: list[int] = field(default_factory=list)
    pages: tuple[int, ...] = ()
    unread: int = 0  # tokens still to prefill

    @property
    def length(self) -> int:
        return len(self.order.prompt) + len(self.answer)

    @property
    def shortfall(self) -> int:
        """Pages that it lacks for its tokens and the largest tree after them."""
        return -(-(self.length + SPAN) // PAGE) - len(self.pages)


class Scheduler:
    def __init__(self, pages: Pages, limits: Limits, speculation: Speculate, stats: EngineStats) -> None:
        self.pages, self.speculation, self._limits, self._stats = pages, speculation, limits, stats
        self._waiting: OrderedDict[int, _Request] = OrderedDict()
        self._running: dict[int, _Request] = {}  # oldest first
        self._released: list[int] = []
        self._shortest_first = False

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._running or self._released)

    def add(self, order: Submit) -> None:
        self._waiting[order.id] = _Request(order)

    def cancel(self, request: int) -> None:
        self._waiting.pop(request, None)
        if request in self._running:
            self._release(request)

    def schedule(self) -> Plan:
        """The plan holds its pages until `apply`, so a request may be cancelled while its step is in flight."""
        decodes = self._schedule_decodes()
        room = min(self._limits.shared_prefill, self._limits.rows - len(decodes)) if decodes else self._limits.rows
        admitted, prefills = self._schedule_prefills(room)
        rows = len(decodes) + sum(prefill.end - prefill.start for prefill in prefills)
        budget = min(self._limits.rows - rows, self._limits.picks - len(decodes) - len(prefills))
        released, self._released = tuple(self._released), []
        plan = Plan(
            released, admitted, decodes, prefills, self.speculation.k > 0, budget, self.speculation.min_acceptance
        )
        for work in plan.works:
            self.pages.hold(work.pages)
        return plan

    def apply(self, plan: Plan, result: Result) -> tuple[Output, ...]:
        for work in plan.works:
            self.pages.drop(work.pages)
        return tuple(self._extend(self._running[id], tokens) for id, tokens in result.items() if id in self._running)

    def publish(self) -> None:
        self._stats.k, self._stats.kv_usage = self.speculation.k, 1 - self.pages.free / self.pages.count
        self._stats.running, self._stats.waiting = len(self._running), len(self._waiting)

    def _schedule_decodes(self) -> tuple[Decode, ...]:
        decodes = []
        for id, request in list(self._running.items()):
            while id in self._running and request.shortfall > self.pages.free:
                self._preempt_newest()
            if id in self._running and not request.unread:
                request.pages += self.pages.take(request.shortfall)
                left = request.order.max_tokens - len(request.answer)
                decodes.append(Decode(id, request.pages, min(self.speculation.k, left - 1)))
        return tuple(decodes)

    def _schedule_prefills(self, room: int) -> tuple[tuple[Admission, ...], tuple[Prefill, ...]]:
        admitted = []
        while self._can_admit():
            admitted.append(self._admit())
        prefills = []
        reading = [request for request in self._running.values() if request.unread]
        # Oldest first and shortest first by turns: a long prompt neither blocks short ones nor starves behind them.
        self._shortest_first = not self._shortest_first
        for request in sorted(reading, key=lambda r: r.unread) if self._shortest_first else reading:
            if count := min(request.unread, room):
                start = request.length - request.unread
                prefills.append(Prefill(request.order.id, request.pages, start, start + count))
                request.unread, room = request.unread - count, room - count
        return tuple(admitted), tuple(prefills)

    def _can_admit(self) -> bool:
        if not self._waiting or len(self._running) == self._limits.sequences:
            return False
        # A spare page for each running request, or the newcomer would be preempted as soon as one of them grew.
        return next(iter(self._waiting.values())).shortfall + len(self._running) <= self.pages.free

    def _admit(self) -> Admission:
        id, request = self._waiting.popitem(last=False)
        self._running[id] = request
        request.pages, request.unread = self.pages.take(request.shortfall), request.length
        if not request.answer:
            request.queue_seconds = time.monotonic() - request.arrived
        return Admission(id, (*request.order.prompt, *request.answer), request.order.sampling, request.order.tenant)

    def _preempt_newest(self) -> None:
        """It is recomputed later, to the same bits."""
        id = next(reversed(self._running))
        self._waiting[id] = self._release(id)
        self._waiting.move_to_end(id, last=False)
        self._stats.preemptions += 1

    def _release(self, id: int) -> _Request:
        request = self._running.pop(id)
        self.pages.drop(request.pages)
        request.pages = ()
        self._released.append(id)
        return request

    def _extend(self, request: _Request, tokens: list[int]) -> Output:
        order = request.order
        stop = next((i for i, token in enumerate(tokens) if token in order.stop_tokens), None)
        kept = tokens if stop is None else tokens[: stop + 1]
        request.answer += kept
        finish: Finish | None = (
            "stop" if stop is not None else "length" if len(request.answer) == order.max_tokens else None
        )
        if finish:
            self._release(order.id)
        queue_seconds, request.queue_seconds = request.queue_seconds, None
        return Output(order.id, tuple(kept), finish, queue_seconds)
