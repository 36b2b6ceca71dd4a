"""The engine's step: schedule, submit, collect, apply."""

from collections.abc import Callable

from specfleet_api.settings import EngineSettings
from specfleet_api.stats import EngineStats
from specfleet_kernels.interface import PAGE, Kernels
from specfleet_runtime.engine.messages import Cancel, Command, Output, Speculate, Submit
from specfleet_runtime.engine.pages import Pages
from specfleet_runtime.engine.scheduler import Scheduler
from specfleet_runtime.runner.assemble import assemble
from specfleet_runtime.runner.plan import Plan


class Engine:
    def __init__(self, settings: EngineSettings, kernels: Kernels) -> None:
        self._stats = EngineStats()
        self.runner, self.info = assemble(settings, kernels, self._stats)
        pages, speculation = Pages(self.info.kv_tokens // PAGE), Speculate(settings.k, settings.min_acceptance)
        self.scheduler = Scheduler(pages, self.runner.decoder.limits, speculation, self._stats)
        self._next: Plan | None = None

    def obey(self, command: Command) -> None:
        match command:
            case Submit():
                self.scheduler.add(command)
            case Cancel():
                self.scheduler.cancel(command.id)
            case Speculate():
                self.scheduler.speculation = command

    def step(self, meanwhile: Callable[[], None] = lambda: None) -> tuple[Output, ...]:
        """`meanwhile`, and the scheduling of the next step, overlap the device's work on this one."""
        if not (plan := self._next or self.scheduler.schedule()):
            return ()
        collect = self.runner.submit(plan)
        meanwhile()
        self._next = self.scheduler.schedule()
        return self.scheduler.apply(collect())

    def stats(self) -> EngineStats:
        self.scheduler.publish()
        return self._stats
