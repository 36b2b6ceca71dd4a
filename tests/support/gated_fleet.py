"""The simulated cluster, with a gateway's pods and golden Jobs."""

from dataclasses import dataclass, field, replace

from fleet_simulator import Fleet
from specfleet_api.golden import GoldenSummary
from specfleet_operator.gates import Front, Run

CASES = 20
START, RUN = 4.0, 6.0  # seconds that a gateway pod and a Job take


@dataclass
class GatedFleet(Fleet):
    failures: dict = field(default_factory=dict)  # by model: how many of the cases it fails, or why it cannot be asked
    gateway_trouble: str | None = None

    def __post_init__(self):
        super().__post_init__()
        self.made = self.settings = self.nightly = None
        self.front, self.outdated, self.jobs, self.started = Front(), 0, {}, []
        self.served = set()  # models that have ever had traffic

    def snapshot(self):
        runs = tuple(self.outcome(name, *job) for name, job in self.jobs.items())
        edition = self.spec.golden.model_dump_json() if self.spec.golden else ""
        return replace(
            super().snapshot(),
            front=self.gateway(),
            golden_runs=runs,
            golden_edition=edition,
            golden_scheduled=self.nightly is not None,
        )

    def gateway(self):
        wanted = self.spec.gateway
        if self.made is None:
            return Front(leads=self.front.leads, closed=self.front.closed)
        if wanted and wanted != self.settings:
            self.made, self.settings, self.outdated = self.now, wanted, self.front.ready
        current = self.settings.replicas if self.now - self.made >= START and not self.gateway_trouble else 0
        self.outdated = 0 if current else self.outdated
        return replace(
            self.front,
            exists=True,
            ready=current + self.outdated,
            current=current,
            outdated=self.outdated,
            trouble=self.gateway_trouble,
        )

    def summary(self, check):
        failed = self.failures.get(self.pods[check.pod].model, 0)
        if isinstance(failed, str):
            return GoldenSummary("Unreachable", failed)
        skipped = min(self.failures.get(self.pods[check.against].model, 0), failed) if check.against else 0
        judged, failed = CASES - skipped, failed - skipped
        verdict = "Drifted" if failed > check.tolerance * judged + 1e-9 else "Passed"
        return GoldenSummary(verdict, f"{failed} of {judged} cases failed", judged - failed, failed, skipped)

    def outcome(self, name, check, key, began, summary):
        done = self.now >= began + RUN
        return Run(name, check.subject, key, began + RUN if done else None, summary if done else None)

    def start(self, check, key):
        self.started.append(check)
        self.jobs[f"job-{len(self.started)}"] = (check, key, self.now, self.summary(check))

    def pass_a_night(self):
        self.start(self.nightly, None)
        self.run(RUN + 1)

    def act(self, decision):
        self.front = replace(
            self.gateway(),
            leads=decision.gateway_leads,
            closed=bool(decision.status.gateway and decision.status.gateway.sealed),
        )
        if self.spec.gateway and self.made is None:
            self.made, self.settings = self.now, self.spec.gateway
        if decision.gateway_unneeded:
            self.made = None
        for name in decision.checks.stop:
            del self.jobs[name]
        for check in decision.checks.start:
            self.start(check, check.key)
        self.nightly = decision.checks.nightly
        super().act(decision)
        self.served |= set(self.serving())
