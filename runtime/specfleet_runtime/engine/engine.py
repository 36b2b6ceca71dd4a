"""The engine's step: schedule, submit, collect, apply."""

from specfleet_api.settings import EngineSettings
from specfleet_api.stats import EngineStats
from specfleet_kernels.interface import PAGE, Kernels
from specfleet_runtime.engine.messages import Cancel, Command, Output, Speculate, Submit
from specfleet_runtime.engine.pages import Pages
from specfleet_runtime.engine.scheduler import Scheduler
from specfleet_runtime.runner.assemble import assemble


class Engine:
    def __init__(self, settings: EngineSettings, kernels: Kernels) -> None:
        self._stats = EngineStats()
        self.runner, self.info = assemble(settings, kernels, self._stats)
        pages, speculation = Pages(self.info.kv_tokens // PAGE), Speculate(settings.k, settings.min_acceptance)
        self.scheduler = Scheduler(pages, self.runner.decoder.limits, speculation, self._stats)

    def obey(self, command: Command) -> None:
        match command:
            case Submit():
                self.scheduler.add(command)
            case Cancel():
                self.scheduler.cancel(command.id)
            case Speculate():
                self.scheduler.speculation = command

    def step(self) -> tuple[Output, ...]:
        plan = self.scheduler.schedule()
        collect = self.runner.submit(plan)
        return self.scheduler.apply(plan, collect())

    def stats(self) -> EngineStats:
        self.scheduler.publish()
        return self._stats
