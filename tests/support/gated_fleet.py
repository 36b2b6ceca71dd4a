"""The simulated cluster, with a gateway's pods and golden Jobs."""

from collections import Counter
from dataclasses import dataclass, field, replace

from fleet_simulator import Fleet
from specfleet_api.golden import GoldenSummary
from specfleet_api.mirror import MirrorStats, PairOutcome
from specfleet_operator.decide.progress import is_at_mirror_step
from specfleet_operator.mirror_series import MirrorSeries
from specfleet_operator.snapshot import GoldenCheck, GoldenRun, ObservedGateway

NUM_CASES = 20
GATEWAY_START_SECONDS = 4.0
JOB_SECONDS = 6.0


@dataclass
class SimulatedJob:
    check: GoldenCheck
    key: str | None  # The CronJob's Jobs have none.
    started_at: float
    summary: GoldenSummary


@dataclass
class GatedFleet(Fleet):
    # By model: how many of the golden cases it fails or, as a string, why it cannot be reached.
    failures: dict = field(default_factory=dict)
    gateway_start_error: str | None = None
    gateway_can_mirror: bool = True  # That of an earlier release cannot.
    # By model: the outcomes of its pairs, which repeat. With none, it leaves the copies unanswered.
    pair_outcomes: dict = field(default_factory=dict)

    def __post_init__(self):
        super().__post_init__()
        self.gateway = ObservedGateway()
        self.gateway_created_at = None
        self.gateway_spec = None
        self.num_outdated_gateways = 0
        self.mirror = None
        self.mirror_stats = None
        self.mirror_series = MirrorSeries()

        self.jobs = {}
        self.nightly = None
        self.started_checks = []
        self.served_models = set()  # The models that have ever had traffic.

    def run_nightly_check(self):
        self._start_job(self.nightly, key=None)
        self.run(JOB_SECONDS + 1)

    def change_leader(self):
        super().change_leader()
        self.mirror_series = MirrorSeries()

    def tick(self):
        if self.traffic and self.mirrored_pod():
            outcomes = self.pair_outcomes.get(self.mirrored_pod().model, [PairOutcome.SAME])
            self.count_pair(outcomes[self.mirror_stats.started % len(outcomes)] if outcomes else None)
        super().tick()

    def mirrored_pod(self):
        """The pod that gets copies of requests, while there are any to copy."""
        if self.mirror and self.mirror.source_pod and self.gateway.is_selected:
            return self.pods.get(self.mirror.canary_pod)
        return None

    def count_pair(self, outcome):
        self.mirror_stats.started += 1
        if outcome:
            self.mirror_stats.outcomes[outcome] += 1
        self.mirror_stats.silent_seconds = 0 if outcome else self.mirror_stats.silent_seconds + self.tick_seconds

    def gets_requests(self, replica):
        mirrored = self.mirrored_pod()
        return replica.in_service or (mirrored is not None and mirrored.replica.name == replica.name)

    def snapshot(self):
        self._scrape_mirror()
        return replace(
            super().snapshot(),
            gateway=replace(self._advance_gateway(), mirror=self.mirror_series),
            golden_runs=tuple(self._observe_job(name, job) for name, job in self.jobs.items()),
            golden_edition=self.spec.golden.model_dump_json() if self.spec.golden else "",
            golden_scheduled=self.nightly is not None,
        )

    def apply_decision(self, decision):
        self.gateway = replace(
            self._advance_gateway(),
            is_selected=decision.service_selects_gateway,
            is_policy_in_force=bool(decision.status.gateway and decision.status.gateway.sealed),
        )
        if self.spec.gateway and self.gateway_created_at is None:
            self._create_gateway_pods()
        if decision.should_delete_gateway:
            self.gateway_created_at = None

        self.mirror = decision.mirror if self.gateway_can_mirror else None
        if self.mirror is None:
            self.mirror_stats = None
        elif self.mirror_stats is None or self.mirror_stats.revision != self.mirror.revision:
            self.mirror_stats = MirrorStats(self.mirror.revision, run=str(self.now), outcomes=Counter())

        for name in decision.golden_jobs.stop:
            del self.jobs[name]
        for check in decision.golden_jobs.start:
            self._start_job(check, check.key)
        self.nightly = decision.golden_jobs.nightly

        super().apply_decision(decision)
        self.served_models |= set(self.serving())

    def _scrape_mirror(self):
        if not (self.status.rollout and is_at_mirror_step(self.spec, self.status.rollout)):
            self.mirror_series = MirrorSeries()
            return
        readings = [replace(self.mirror_stats, outcomes=dict(self.mirror_stats.outcomes))] if self.mirror_stats else []
        self.mirror_series = self.mirror_series.after_reading(readings, self.now)

    def _create_gateway_pods(self):
        self.gateway_created_at = self.now
        self.gateway_spec = self.spec.gateway

    def _advance_gateway(self):
        if self.gateway_created_at is None:
            return ObservedGateway(
                is_selected=self.gateway.is_selected, is_policy_in_force=self.gateway.is_policy_in_force
            )

        # After a change of settings, the old pods serve until the new ones have started.
        if self.spec.gateway and self.spec.gateway != self.gateway_spec:
            self._create_gateway_pods()
            self.num_outdated_gateways = self.gateway.num_ready
        num_up_to_date = 0
        if self.now - self.gateway_created_at >= GATEWAY_START_SECONDS and not self.gateway_start_error:
            num_up_to_date = self.gateway_spec.replicas
            self.num_outdated_gateways = 0

        return replace(
            self.gateway,
            exists=True,
            num_ready=num_up_to_date + self.num_outdated_gateways,
            num_up_to_date=num_up_to_date,
            num_outdated=self.num_outdated_gateways,
            start_error=self.gateway_start_error,
        )

    def _start_job(self, check, key):
        self.started_checks.append(check)
        self.jobs[f"job-{len(self.started_checks)}"] = SimulatedJob(check, key, self.now, self._summarize(check))

    def _summarize(self, check):
        num_failed = self.failures.get(self.pods[check.pod].model, 0)
        if isinstance(num_failed, str):
            return GoldenSummary("Unreachable", num_failed)

        # Cases that the stable revision fails too are skipped.
        num_skipped = min(self.failures.get(self.pods[check.against].model, 0), num_failed) if check.against else 0
        num_judged = NUM_CASES - num_skipped
        num_failed -= num_skipped
        verdict = "Drifted" if num_failed > check.tolerance * num_judged + 1e-9 else "Passed"
        message = f"{num_failed} of {num_judged} cases failed"
        return GoldenSummary(verdict, message, num_judged - num_failed, num_failed, num_skipped)

    def _observe_job(self, name, job):
        ends_at = job.started_at + JOB_SECONDS
        if self.now < ends_at:
            return GoldenRun(name, job.check.subject, job.key)
        return GoldenRun(name, job.check.subject, job.key, ended_at=ends_at, summary=job.summary)
