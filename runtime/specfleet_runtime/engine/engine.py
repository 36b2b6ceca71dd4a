"""The engine's step: schedule, submit, collect, apply."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from specfleet_api.settings import EngineSettings
from specfleet_api.stats import EngineStats
from specfleet_kernels.interface import PAGE, Kernels
from specfleet_runtime.engine.messages import Cancel, Command, Output, Speculate, Submit
from specfleet_runtime.engine.pages import Pages
from specfleet_runtime.engine.scheduler import Scheduler
from specfleet_runtime.runner.assemble import assemble
from specfleet_runtime.runner.plan import Plan

COMPILE_WAIT = 0.005  # seconds for which an engine with nothing else to do waits for a grammar


class Engine:
    def __init__(self, settings: EngineSettings, kernels: Kernels) -> None:
        self._stats = EngineStats()
        self.runner, self.info = assemble(settings, kernels, self._stats)
        pages, speculation = (
            Pages(self.info.kv_tokens // PAGE),
            Speculate(settings.k, settings.min_acceptance, settings.time_per_token),
        )
        self.scheduler = Scheduler(
            pages,
            Pages(self.runner.swap.count),
            self.runner.decoder.limits,
            self.runner.costs,
            speculation,
            self._stats,
        )
        self._next: Plan | None = None
        # A large grammar takes up to a second to compile, which no other request should wait for.
        self._compiler = ThreadPoolExecutor(1, "grammars")
        self._compiling: dict[int, tuple[Future[Any], Submit]] = {}
        # This part holds the interpreter's lock, so it is done now. Should it fail, only grammars are refused.
        wait([self._compiler.submit(lambda: self.runner.grammars.tokenizer)])

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not self._compiling

    def obey(self, command: Command) -> None:
        match command:
            case Submit() if grammar := command.sampling.grammar:
                compiled = self._compiler.submit(self.runner.grammars.compile, grammar, command.tenant)
                self._compiling[command.id] = compiled, command
            case Submit():
                self.scheduler.add(command)
            case Cancel() if command.id in self._compiling:
                self._compiling.pop(command.id)[0].cancel()
            case Cancel():
                self.scheduler.cancel(command.id)
            case Speculate():
                self.scheduler.speculation = command

    def step(self, meanwhile: Callable[[], None] = lambda: None) -> tuple[Output, ...]:
        """`meanwhile`, and the scheduling of the next step, overlap the device's work on this one."""
        if refused := self._add_compiled():
            return refused
        if not (plan := self._next or self.scheduler.schedule()):
            meanwhile()
            return ()
        collect = self.runner.submit(plan)
        meanwhile()
        self._next = self.scheduler.schedule()
        return self.scheduler.apply(collect())

    def stats(self) -> EngineStats:
        self.scheduler.publish()
        self._stats.waiting += len(self._compiling)
        return self._stats

    def _add_compiled(self) -> tuple[Output, ...]:
        """Returns the ends of the requests that cannot start."""
        if not self._compiling:
            return ()
        futures, refused = [future for future, _ in self._compiling.values()], []
        done, _ = wait(futures, COMPILE_WAIT * self.scheduler.idle, FIRST_COMPLETED)
        for id in [id for id, (future, _) in self._compiling.items() if future in done]:
            future, order = self._compiling.pop(id)
            if error := future.exception():
                refused.append(Output(id, (), None, error=f"Grammars cannot be used with this model: {error}"))
            else:
                self.scheduler.add(order)
        return tuple(refused)
