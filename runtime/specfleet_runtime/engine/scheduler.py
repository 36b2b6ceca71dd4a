"""Continuous batching: every running request decodes in each step, and prompts fill the rows that are left."""

import time
from collections import OrderedDict, deque
from dataclasses import dataclass, field

from specfleet_api.stats import EngineStats
from specfleet_kernels.interface import PAGE, SPAN
from specfleet_runtime.engine.messages import Output, Speculate, Submit
from specfleet_runtime.engine.pages import Pages
from specfleet_runtime.models.decoder import Limits
from specfleet_runtime.runner.plan import Admission, Decode, Plan, Prefill, Result
from specfleet_runtime.sequence import Finish


@dataclass
class _Request:
    order: Submit
    arrived: float = field(default_factory=time.monotonic)
    queue_seconds: float | None = None
    answer: list[int] = field(default_factory=list)
    pages: tuple[int, ...] = ()
    unread: int = 0  # tokens still to prefill
    in_flight: int = 0  # plans

    @property
    def length(self) -> int:
        return len(self.order.prompt) + len(self.answer)

    @property
    def limit(self) -> int:
        return len(self.order.prompt) + self.order.max_tokens

    @property
    def shortfall(self) -> int:
        """Pages that it lacks, should every plan in flight accept a whole tree, for one more tree."""
        longest = self.length if self.unread else min(self.length + self.in_flight * SPAN, self.limit)
        return max(-(-(longest + SPAN) // PAGE) - len(self.pages), 0)


class Scheduler:
    def __init__(self, pages: Pages, limits: Limits, speculation: Speculate, stats: EngineStats) -> None:
        self.pages, self.speculation, self._limits, self._stats = pages, speculation, limits, stats
        self._waiting: OrderedDict[int, _Request] = OrderedDict()
        self._running: dict[int, _Request] = {}  # oldest first
        self._in_flight: deque[list[_Request]] = deque()
        self._released: list[int] = []
        self._shortest_first = False

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._running or self._released or self._in_flight)

    def add(self, order: Submit) -> None:
        self._waiting[order.id] = _Request(order)

    def cancel(self, request: int) -> None:
        self._waiting.pop(request, None)
        if request in self._running:
            self._release(request)

    def schedule(self) -> Plan | None:
        """May be called while plans are in flight; returns nothing if one of them has to come back first."""
        if self._in_flight and sum(request.shortfall for request in self._running.values()) > self.pages.free:
            return None  # preempting would free nothing yet
        decodes = self._schedule_decodes()
        room = min(self._limits.shared_prefill, self._limits.rows - len(decodes)) if decodes else self._limits.rows
        admitted, prefills = self._schedule_prefills(room)
        rows = len(decodes) + sum(prefill.end - prefill.start for prefill in prefills)
        budget = min(self._limits.rows - rows, self._limits.picks - len(decodes) - len(prefills))
        released, self._released = tuple(self._released), []
        if not (rows or released):
            return None
        plan = Plan(released, admitted, decodes, prefills, budget, self.speculation.k, self.speculation.min_acceptance)
        self._in_flight.append([self._running[work.id] for work in plan.works])
        for request in self._in_flight[-1]:
            request.in_flight += 1
        return plan

    def apply(self, result: Result) -> tuple[Output, ...]:
        """Takes the result of the oldest plan in flight."""
        outputs = []
        for request in self._in_flight.popleft():
            id = request.order.id
            request.in_flight -= 1
            if id not in self._running:
                self._reclaim(request)
            elif id in result:
                outputs.append(self._extend(request, *result[id]))
        return tuple(outputs)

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
                decodes.append(Decode(id, request.pages))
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
        order = request.order
        tokens = (*order.prompt, *request.answer)
        return Admission(id, tokens, order.sampling, request.limit, order.stop_tokens, order.tenant)

    def _preempt_newest(self) -> None:
        """It is recomputed later, to the same bits."""
        id = next(reversed(self._running))
        self._waiting[id] = self._release(id)
        self._waiting.move_to_end(id, last=False)
        self._stats.preemptions += 1

    def _release(self, id: int) -> _Request:
        request = self._running.pop(id)
        self._released.append(id)
        self._reclaim(request)
        return request

    def _reclaim(self, request: _Request) -> None:
        if not request.in_flight:
            self.pages.give_back(request.pages)
            request.pages = ()

    def _extend(self, request: _Request, tokens: tuple[int, ...], finish: Finish | None) -> Output:
        request.answer += tokens
        if finish:
            self._release(request.order.id)
        queue_seconds, request.queue_seconds = request.queue_seconds, None
        return Output(request.order.id, tokens, finish, queue_seconds=queue_seconds)
