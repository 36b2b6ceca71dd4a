"""The engine's step: schedule, execute, apply."""

import time
from collections.abc import Callable, Iterable
from functools import partial

from specfleet_api.settings import EngineSettings
from specfleet_api.stats import EngineStats
from specfleet_kernels.interface import Kernels
from specfleet_runtime.distributed.process_group import ProcessGroup
from specfleet_runtime.engine.executor import Executor
from specfleet_runtime.engine.grammar_queue import GrammarQueue
from specfleet_runtime.engine.messages import (
    AbortRequest,
    AddRequest,
    CommitTokens,
    EngineCommand,
    LearnedDrafter,
    RequestOutput,
    RuntimeConfig,
)
from specfleet_runtime.engine.scheduler import Scheduler
from specfleet_runtime.kv_cache.hybrid_manager import create_manager
from specfleet_runtime.runner.scheduler_output import ModelRunnerOutput, SchedulerOutput
from specfleet_runtime.runner.startup.build import build_model_runner
from specfleet_runtime.spec_decode.drafters.interface import DrafterFactory
from specfleet_runtime.spec_decode.learning.pacing import Pacer


class Engine:
    def __init__(
        self,
        settings: EngineSettings,
        kernels: Kernels,
        process_group: ProcessGroup | None = None,
        extra_drafters: Iterable[DrafterFactory] = (),
    ) -> None:
        """`extra_drafters` run beside those that the settings name. Training records hidden states with one."""
        self._stats = EngineStats()
        self.runner, self.learner, self.info = build_model_runner(
            settings, kernels, self._stats, process_group, extra_drafters
        )
        self.learner.follow_commands()
        self._pacer = Pacer()
        cache = self.runner.graph_runner.cache
        self.scheduler = Scheduler(
            kv_cache=create_manager(cache.num_pages, self.runner.swap.num_pages, cache.layout),
            limits=self.runner.graph_runner.limits,
            cost_model=self.runner.cost_model,
            config=RuntimeConfig.from_settings(settings),
            stats=self._stats,
            num_stages=self.runner.num_stages,
        )
        self.executor = Executor(self.runner)
        self._grammar_queue = GrammarQueue(self.runner.grammars)
        self._rejections: list[RequestOutput] = []  # the outputs of requests that this step ends before they start

    @property
    def is_idle(self) -> bool:
        return self.scheduler.is_idle and not self._grammar_queue

    def step(self, poll_commands: Callable[[], None] = lambda: None) -> tuple[RequestOutput, ...]:
        """`poll_commands` is called while the device works, and may pass new commands to `handle`."""
        started = time.perf_counter()
        self.learner.follow_commands()
        scheduler_outputs = self._schedule()
        result = self.executor.execute(scheduler_outputs, while_running=partial(self._prepare_next_step, poll_commands))
        if result:
            self._pacer.record_step(time.perf_counter() - started)
        return self._apply(result)

    def learn(self) -> bool:
        """Between steps, does a slice of learning if there is one and serving can spare the time. Says if it did."""
        if not self.is_idle:
            has_queue = self.scheduler.num_waiting > 0
            if not (
                self.learner.is_active and self._pacer.allows_slice(has_queue, self.scheduler.config.time_per_token)
            ):
                return False
        started = time.perf_counter()
        has_worked = self.learner.work()
        if has_worked:
            self._pacer.record_slice(time.perf_counter() - started)
        return has_worked

    def handle(self, command: EngineCommand) -> None:
        match command:
            case AddRequest() if command.sampling.grammar:
                self._grammar_queue.add(command)
            case AddRequest():
                self.scheduler.add(command)
            case CommitTokens():
                self.scheduler.commit_tokens(command)
            case AbortRequest():
                self._grammar_queue.release(command.request_id)
                self.scheduler.abort(command.request_id)
            case RuntimeConfig():
                self.scheduler.config = command
                self.learner.wanted_mode = command.learning
            case LearnedDrafter():
                self.learner.receive(command.weights)

    def stats(self) -> EngineStats:
        self.scheduler.update_stats()
        self.learner.update_stats()
        self._stats.waiting += len(self._grammar_queue)
        return self._stats

    def _schedule(self) -> list[SchedulerOutput]:
        """Schedules as many steps as the executor has room for: at most one, unless a pipeline has stages to fill."""
        self._add_compiled_requests(wait=self.scheduler.is_idle)
        self.scheduler.cost_ratio = self.runner.cost_correction.ratio

        scheduler_outputs = []
        for _ in range(self.executor.num_steps_wanted):
            scheduler_output = self.scheduler.schedule()
            if scheduler_output is None:
                break
            scheduler_outputs.append(scheduler_output)
        return scheduler_outputs

    def _prepare_next_step(self, poll_commands: Callable[[], None]) -> None:
        """The host's work that overlaps the device's."""
        poll_commands()
        # A small grammar compiles in a moment, and a request that missed the next batch would wait a whole step.
        self._add_compiled_requests(wait=self._grammar_queue.has_new_grammar)
        if not self.executor.num_in_flight:
            return

        if self.executor.can_schedule_ahead:
            self.executor.enqueue(self.scheduler.schedule())
        self._rejections += self.scheduler.shed()

    def _apply(self, result: ModelRunnerOutput | None) -> tuple[RequestOutput, ...]:
        outputs = tuple(self._rejections)
        self._rejections.clear()
        if result is not None:
            outputs += self.scheduler.apply(result)

        for output in outputs:
            if output.is_finished:
                self._grammar_queue.release(output.request_id)
        return outputs

    def _add_compiled_requests(self, wait: bool) -> None:
        ready, failures = self._grammar_queue.pop_compiled(wait)
        for command in ready:
            self.scheduler.add(command)
        self._rejections += failures
