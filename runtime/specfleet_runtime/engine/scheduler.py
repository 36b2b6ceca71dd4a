"""Continuous batching: every running request decodes in each step, and chunks of prompts fill the rest of the batch.

A request is waiting or running. There are two ways back from running to waiting, and neither changes its output:

- A paused request gives up its place in the batch. It keeps its pages, so it resumes with one token of prefill.
- A preempted request gives up its pages too. They are swapped out, or recomputed when it returns.

Several steps can be in flight at once, and a request's pages are freed only when all its steps have returned. The
`fairness` package chooses whom to admit, pause and preempt.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field, replace
from itertools import islice
from operator import attrgetter

from specfleet_api.stats import EngineStats
from specfleet_kernels.math_utils import cdiv
from specfleet_runtime.engine.admission import AdmissionPolicy
from specfleet_runtime.engine.fairness.batch_view import BatchView
from specfleet_runtime.engine.fairness.policy import choose_admission
from specfleet_runtime.engine.fairness.preemption import choose_victim_for_growth
from specfleet_runtime.engine.fairness.queue import FairShareQueue
from specfleet_runtime.engine.messages import AddRequest, CommitTokens, RequestOutput, RuntimeConfig
from specfleet_runtime.engine.prefill import PrefillScheduler
from specfleet_runtime.engine.request import DraftPoolRequest, Request
from specfleet_runtime.kv_cache.manager import KVCacheManager
from specfleet_runtime.runner.batch_limits import BatchLimits
from specfleet_runtime.runner.cost_model import CostModel
from specfleet_runtime.runner.scheduler_output import (
    ModelRunnerOutput,
    NewRequest,
    PageCopy,
    ScheduledDecode,
    SchedulerOutput,
    StepOutput,
)

ADMISSION_INTERVAL_STEPS = 4  # While no request arrives or leaves, the waiting ones are considered only this often.
MAX_SHED_CHECKS = 32  # One step checks this many waiting requests for lateness.


@dataclass
class _BatchChanges:
    """What one step changes in the batch."""

    new_requests: list[NewRequest] = field(default_factory=list)
    swap_out: list[PageCopy] = field(default_factory=list)
    swap_in: list[PageCopy] = field(default_factory=list)
    swapping_in: set[Request] = field(default_factory=set)  # These sit out one step, which their copies overlap.


class Scheduler:
    def __init__(
        self,
        kv_cache: KVCacheManager,
        limits: BatchLimits,
        cost_model: CostModel,
        config: RuntimeConfig,
        stats: EngineStats,
        num_stages: int = 1,
    ) -> None:
        self.kv_cache = kv_cache
        self.config = config
        self.cost_model = cost_model
        self.cost_ratio = 1.0  # real seconds for each second that the cost model predicts
        self._limits = limits
        self._stats = stats
        self._num_stages = num_stages

        self._requests: dict[int, Request] = {}  # waiting or running
        self._running: dict[int, Request] = {}  # in the order of admission
        self._waiting = FairShareQueue(kv_cache)
        self._sheddable: OrderedDict[int, Request] = OrderedDict()  # in the order in which `shed` will check them
        self._prefill_scheduler = PrefillScheduler(kv_cache, self._waiting)

        self._step = 0  # the number of steps scheduled so far
        self._next_admission_step = 0
        self._is_draining = False  # An admission needs pages that steps in flight still use.
        self._in_flight: deque[list[Request]] = deque()  # the requests of each step, oldest step first
        self._released_ids: list[int] = []  # These have left the batch since the last step.
        self._rewound: dict[int, Request] = {}  # The runner gets their new tokens by releasing and adding them again.

    @property
    def num_waiting(self) -> int:
        return len(self._requests) - len(self._running)

    @property
    def is_idle(self) -> bool:
        if self._released_ids or self._in_flight or self._should_admit:
            return False
        return all(request.is_awaiting_commit for request in self._running.values())

    def schedule(self) -> SchedulerOutput | None:
        """Chooses the next step's batch. Returns None if there is no work, or a step in flight has to return first."""
        growing = self.kv_cache.growing(self._running.values())
        if self._in_flight and (self._is_draining or self._lack_pages(growing)):
            return None  # Preempting would not free any pages yet.
        self._is_draining = False

        changes = _BatchChanges()
        self._allocate_for_running(growing, changes)
        if self._should_admit:
            self._admit_waiting(changes)

        scheduler_output = self._build_output(changes)
        if scheduler_output:
            self._mark_in_flight(scheduler_output)
        return scheduler_output

    def apply(self, result: ModelRunnerOutput) -> tuple[RequestOutput, ...]:
        """Takes the result of the oldest step in flight. A request that has been paused since still gets its tokens."""
        outputs = []
        for request in self._in_flight.popleft():
            request_id = request.request_id
            request.num_steps_in_flight -= 1
            if self._requests.get(request_id) is not request:  # It has ended. A draft pool may have reused its id.
                self._free_unless_in_flight(request)
                continue
            if request.num_stale_steps:
                request.num_stale_steps -= 1
                continue

            output = self._update_request(request, result[request_id]) if request_id in result else None
            if output:
                outputs.append(output)
            if request_id not in self._running and request_id in self._requests:
                self._restart_unless_resumable(request)
        return tuple(outputs)

    def add(self, command: AddRequest) -> None:
        request_class = DraftPoolRequest if command.lookahead else Request
        request = request_class(command, self._waiting.group_for(command), self._waiting.next_order())
        self._requests[request.request_id] = request
        self._waiting.add(request)
        self._next_admission_step = self._step
        if request.is_sheddable:
            self._sheddable[request.request_id] = request
            self._sheddable.move_to_end(request.request_id, last=False)

    def commit_tokens(self, command: CommitTokens) -> None:
        request = self._requests.get(command.request_id)
        if not isinstance(request, DraftPoolRequest):
            return
        did_rewind = request.commit(command)
        if did_rewind and request.request_id in self._running:
            self._rewound[request.request_id] = request

    def abort(self, request_id: int) -> None:
        if request_id in self._requests:
            self._finish(self._requests[request_id])

    def shed(self) -> tuple[RequestOutput, ...]:
        """Rejects waiting requests that can no longer get their first token in time."""
        if not self.config.sheds_load:
            return ()
        checked = list(islice(self._sheddable.values(), MAX_SHED_CHECKS))
        for request in checked:
            self._sheddable.move_to_end(request.request_id)

        outputs = []
        slo = self.config.time_to_first_token
        for request in sorted(self._admission_policy().late_requests(checked), key=attrgetter("arrival_order")):
            self._finish(request)
            outputs.append(RequestOutput(request.request_id, tokens=(), finish_reason=None, missed_slo_seconds=slo))
        return tuple(outputs)

    def update_stats(self) -> None:
        pool = self.kv_cache.pool
        host_pool = self.kv_cache.host_pool
        self._stats.k = self.config.k
        self._stats.running = len(self._running)
        self._stats.waiting = self.num_waiting
        self._stats.kv_usage = 1 - pool.num_free / pool.num_pages
        self._stats.swapped_pages = host_pool.num_pages - host_pool.num_free

    @property
    def _should_admit(self) -> bool:
        return self.num_waiting > 0 and (self._step >= self._next_admission_step or not self._running)

    def _lack_pages(self, requests: list[Request]) -> bool:
        return sum(map(self.kv_cache.num_missing_pages, requests)) > self.kv_cache.pool.num_free

    def _allocate_for_running(self, growing: list[Request], changes: _BatchChanges) -> None:
        if growing and self._lack_pages(growing):
            self.kv_cache.cancel_snapshots(self._running.values())
        while growing and self._lack_pages(growing):
            self._preempt(choose_victim_for_growth(self._batch_view()), changes)
            growing = [request for request in growing if request.request_id in self._running]
        for request in growing:
            self.kv_cache.allocate(request)

    def _admit_waiting(self, changes: _BatchChanges) -> None:
        while choice := choose_admission(self._batch_view()):
            if any(victim.num_steps_in_flight for victim in choice.to_preempt):
                self._is_draining = True
                break
            for victim in choice.to_preempt:
                self._preempt(victim, changes)
            if choice.to_pause:
                self._pause(choice.to_pause)
            self._admit(choice.request, changes)

        if not self._is_draining:
            self._next_admission_step = self._step + ADMISSION_INTERVAL_STEPS
        # A step swaps out before it swaps in. So host pages are freed only now, when it can no longer reuse them.
        for new_request in changes.new_requests:
            self.kv_cache.free_host_pages(self._running[new_request.request_id])

    def _admit(self, request: Request, changes: _BatchChanges) -> None:
        self._running[request.request_id] = request
        self._sheddable.pop(request.request_id, None)
        self._waiting.mark_running(request)
        request.mark_admitted(self._step)

        swap_in = self.kv_cache.admit(request)
        changes.new_requests.append(request.to_new_request())
        if swap_in:
            changes.swap_in += swap_in
            changes.swapping_in.add(request)

    def _pause(self, request: Request) -> None:
        self._leave_batch(request)
        self._waiting.requeue(request, is_paused=True)
        self._restart_unless_resumable(request)

    def _restart_unless_resumable(self, request: Request) -> None:
        """The runner drops a paused request's prompt log-probabilities, so such a prompt has to start again."""
        if request.num_steps_in_flight:
            return
        if request.needs_prompt_logits or not self.kv_cache.can_resume(request):
            self._waiting.clear_paused(request)
            self.kv_cache.free(request)

    def _preempt(self, request: Request, changes: _BatchChanges) -> None:
        swap_out = self.kv_cache.swap_out(request) if request.has_output else []
        changes.swap_out += swap_out
        self.kv_cache.free(request)

        if request.is_paused:
            self._waiting.clear_paused(request)
        else:
            self._leave_batch(request)
            self._waiting.requeue(request, is_paused=False)
        self._next_admission_step = self._step

        self._stats.preemptions += 1
        if swap_out:
            self._stats.swaps += 1

    def _build_output(self, changes: _BatchChanges) -> SchedulerOutput | None:
        running = self._running.values()
        decoding = [request for request in running if not (request.num_tokens_to_prefill or request.is_awaiting_commit)]
        batch = self._next_micro_batch(decoding) if self._num_stages > 1 else decoding
        # This step and the one in flight may each yield k + 1 tokens.
        self.kv_cache.plan_output_snapshots(batch, max_tokens_ahead=2 * (self.config.k + 1))
        decodes = tuple(
            ScheduledDecode(request.request_id, tuple(request.page_table), request.next_snapshot) for request in batch
        )
        num_tokens_left = self._limits.max_num_tokens - len(decodes)
        num_logits_left = self._limits.max_num_logits - len(decodes)

        policy = self._admission_policy()
        budget = num_tokens_left
        if decoding:
            budget = min(policy.prefill_budget(max(len(decodes), 1)), num_tokens_left)
        short_budget = min(max(policy.short_prefill_budget(len(decodes)), budget), num_tokens_left)
        prefills = self._prefill_scheduler.schedule(running, changes.swapping_in, budget, short_budget, num_logits_left)
        num_tokens_left -= sum(prefill.end - prefill.start for prefill in prefills)
        num_logits_left -= sum(prefill.num_logits for prefill in prefills)

        released_ids = (*self._released_ids, *self._rewound)
        new_requests = (*changes.new_requests, *(request.to_new_request() for request in self._rewound.values()))
        if not (decodes or prefills or released_ids or new_requests):
            return None
        return SchedulerOutput(
            released_ids=released_ids,
            new_pages=self.kv_cache.take_new_pages(),
            swap_out=tuple(changes.swap_out),
            swap_in=tuple(changes.swap_in),
            new_requests=new_requests,
            decodes=decodes,
            prefills=prefills,
            max_draft_tokens=min(num_tokens_left, num_logits_left),
            k=self.config.k,
            min_acceptance=self.config.min_acceptance,
            max_step_seconds=policy.max_step_seconds,
            page_updates=self.kv_cache.take_page_updates(),
        )

    def _next_micro_batch(self, decoding: list[Request]) -> list[Request]:
        """A pipeline has a batch for each stage, and a request's token must come out before it can go in again."""
        ready = [request for request in decoding if not request.num_steps_in_flight]
        return ready[: cdiv(len(decoding), self._num_stages)]

    def _mark_in_flight(self, scheduler_output: SchedulerOutput) -> None:
        self._released_ids.clear()
        self._rewound.clear()
        self._step += 1

        requests = [self._running[scheduled.request_id] for scheduled in scheduler_output.scheduled]
        for request in requests:
            request.num_steps_in_flight += 1
        self._in_flight.append(requests)

    def _update_request(self, request: Request, step_output: StepOutput) -> RequestOutput | None:
        """Returns None if the step produced nothing to send, as in the middle of a prefill."""
        is_first_output = not request.has_output
        request.tokens += step_output.tokens
        request.group.num_generated += len(step_output.tokens)
        self.kv_cache.apply_step(request, step_output)
        if not (step_output.tokens or step_output.error):
            return None

        request.is_prefilling = False
        request.num_computed_tokens = len(request.tokens) - 1
        if step_output.finish_reason or step_output.error:
            self._finish(request)

        output = RequestOutput(
            request_id=request.request_id,
            tokens=step_output.tokens,
            finish_reason=step_output.finish_reason,
            logprobs=step_output.logprobs,
            error=step_output.error,
            draft_start=request.draft_start,
        )
        if not is_first_output:
            return output

        self._stats.prefix_queries += request.num_initial_tokens
        self._stats.prefix_hits += request.num_cached_tokens
        return replace(
            output,
            queue_seconds=request.queue_seconds,
            num_cached_tokens=request.num_cached_tokens,
            prompt_logprobs=step_output.prompt_logprobs,
        )

    def _finish(self, request: Request) -> None:
        if request.request_id in self._running:
            self._leave_batch(request)
        del self._requests[request.request_id]
        self._sheddable.pop(request.request_id, None)
        self._waiting.remove(request)
        self._next_admission_step = self._step

        self.kv_cache.free_host_pages(request)
        self._free_unless_in_flight(request)

    def _leave_batch(self, request: Request) -> None:
        del self._running[request.request_id]
        self._released_ids.append(request.request_id)
        self._rewound.pop(request.request_id, None)

    def _free_unless_in_flight(self, request: Request) -> None:
        if not request.num_steps_in_flight:
            self.kv_cache.free(request)

    def _admission_policy(self) -> AdmissionPolicy:
        return AdmissionPolicy(
            cost_model=self.cost_model,
            cost_ratio=self.cost_ratio,
            max_mixed_prefill_tokens=self._limits.max_mixed_prefill_tokens,
            config=self.config,
            kv_cache=self.kv_cache,
            running=self._running.values(),
            num_stages=self._num_stages,
        )

    def _batch_view(self) -> BatchView:
        return BatchView(
            running=self._running.values(),
            max_running=self._limits.max_num_seqs,
            queue=self._waiting,
            kv_cache=self.kv_cache,
            admission=self._admission_policy(),
            step=self._step,
        )
