"""The demo's eight steps. They apply manifests, send requests and kill one pod: Specfleet makes every other change."""

import math
import secrets
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import yaml

from specfleet_api.status import Status
from specfleet_checks.client import RequestFailed, TimedCompletion
from specfleet_sandbox.cluster import Cluster, Manifest
from specfleet_sandbox.demo import kill, traffic, workload
from specfleet_sandbox.demo.watch import DeploymentEvent, DeploymentWatch, is_condition_true, ready_summary
from specfleet_sandbox.display import Display
from specfleet_sandbox.shell import SandboxError, wait_for

SLO_PERCENTILE = 90
SLO_HEADROOM = 2  # The SLO is this multiple of the measured time per token.
BASELINE_REQUESTS = 8
EXCERPT_CHARACTERS = 200
START_TIMEOUT_SECONDS = 900  # A real cluster has an image and a model to download.


@dataclass(frozen=True)
class DemoOutcome:
    replies: list[str]
    killed_stream: kill.KilledStream
    k: tuple[int, int, int]  # K on predictable traffic, on unpredictable traffic, and after recovery.
    before_rollout: Status
    after_rollback: Status
    events: list[DeploymentEvent]
    num_completed: int


def run(cluster: Cluster, display: Display) -> DemoOutcome:
    """Raises SandboxError if any step does not happen. Deletes what it applied."""
    name = f"demo-{secrets.token_hex(2)}"
    manifest = workload.deployment(name, replicas=2, gateway=workload.GATEWAY)
    with cluster.applied(manifest), traffic.to_service(cluster, name) as user:
        try:
            return DemoScenario(DeploymentWatch(cluster, name), user, display).run(manifest)
        except RequestFailed as error:
            raise SandboxError(f"A request failed: {error}") from error


def milliseconds_per_token(completions: Sequence[TimedCompletion]) -> float:
    return 1000 * statistics.median(each.seconds_per_token for each in completions if each.seconds_per_token)


@dataclass(frozen=True)
class DemoScenario:
    watch: DeploymentWatch
    user: traffic.ServiceClient
    display: Display

    def run(self, manifest: Manifest) -> DemoOutcome:
        self.deploy(manifest)
        replies = self.ask_questions()
        killed_stream = self.kill_a_pod()
        containers = self.watch.container_ids()
        high_k = self.send_predictable_traffic()
        low_k, baseline_ms = self.send_unpredictable_traffic(high_k)
        before = self.recover(low_k)
        after = self.roll_out_slower(baseline_ms)
        if not containers <= self.watch.container_ids():
            raise SandboxError("The stable pod was restarted.")
        events = self.show_events()
        self.require_no_failure()
        num_completed = len(self.user.completions)
        self.display.say(
            f"{num_completed} requests completed and none failed. The stable pod never restarted.", "green"
        )
        return DemoOutcome(replies, killed_stream, (high_k, low_k, before.k or 0), before, after, events, num_completed)

    def deploy(self, manifest: Manifest) -> None:
        with self.display.step("1/8 Apply a SpeculativeDeployment"):
            self.display.say(yaml.safe_dump(manifest, sort_keys=False, default_flow_style=None).strip(), "cyan")
            self.until("it was Ready", lambda status: is_condition_true(status, "Ready"), START_TIMEOUT_SECONDS)
            self.display.say(self.watch.cluster.kubectl("get", "specdep", self.watch.name).strip())

    def ask_questions(self) -> list[str]:
        with self.display.step(f"2/8 Ask it questions through its Service, {self.watch.name}"):
            replies = []
            for question in workload.QUESTIONS:
                self.display.say(f"> {question}", "cyan")
                replies.append(self.user.send(workload.chat(question)).text)
                self.display.say(replies[-1].strip())
            return replies

    def kill_a_pod(self) -> kill.KilledStream:
        """It leaves one replica, so that a canary has room."""
        with self.display.step("3/8 Kill the pod that is streaming a sampled story"):
            request = workload.long_story()
            stream = kill.kill_in_mid_stream(self.watch, self.user, request)
            self.watch.cluster.apply(workload.deployment(self.watch.name, replicas=1, gateway=workload.GATEWAY))
            num_before = len(stream.text_before_kill)
            self.display.say(f"...{stream.text_before_kill[-EXCERPT_CHARACTERS:]}")
            self.display.say(f"[{stream.pod} is killed]", "red")
            self.display.say(f"{stream.text[num_before:][:EXCERPT_CHARACTERS]}...")

            undisturbed = self.user.send(request)
            if stream.text != undisturbed.text:
                raise SandboxError("The resumed stream differs from the undisturbed response.")
            self.display.say(
                f"The other pod took the stream over, with a pause of {stream.longest_pause_seconds:.1f} s at most. "
                f"Asked again, it gives the same {undisturbed.completion_tokens} tokens."
            )
            self.until("one pod was left", lambda s: is_condition_true(s, "Ready") and len(self.watch.pods()) == 1)
            return stream

    def send_predictable_traffic(self) -> int:
        with self.display.step("4/8 Send predictable traffic: text to copy"), self.user.sending(workload.copying()):
            status = self.until("drafts were accepted", lambda s: (s.k or 0) > 1 and (s.acceptance_rate or 0) > 0.5)
            return self.report_k(status)

    def send_unpredictable_traffic(self, high_k: int) -> tuple[int, float]:
        """Returns the lowered K, and the time per token on this traffic, in milliseconds."""
        with self.display.step("5/8 Turn it unpredictable: stories at temperature 1"):
            num_earlier = len(self.user.completions)

            def lowered(status: Status) -> bool:
                measured = len(self.user.completions) - num_earlier >= BASELINE_REQUESTS
                return measured and status.k is not None and status.k <= 1 < high_k

            with self.user.sending(workload.writing()):
                status = self.until("K came down", lowered)
            return self.report_k(status), milliseconds_per_token(self.user.completions[num_earlier:])

    def recover(self, low_k: int) -> Status:
        with self.display.step("6/8 Go back to predictable traffic"), self.user.sending(workload.copying()):
            status = self.until("K went back up", lambda status: (status.k or 0) > max(low_k, 1))
            self.report_k(status)
            return status

    def roll_out_slower(self, baseline_ms: float) -> Status:
        limit = math.ceil(SLO_HEADROOM * baseline_ms)
        slo = {"timePerToken": {"percentile": SLO_PERCENTILE, "limit": f"{limit}ms"}}
        with self.display.step("7/8 Roll out a slower revision"), self.user.sending(workload.writing()):
            self.display.say(
                f"Stories took {baseline_ms:.1f} ms a token here, so the SLO is {SLO_HEADROOM} times that: "
                f"{limit} ms for {SLO_PERCENTILE}% of tokens.\n"
                f"The new revision is {workload.SLOWER_MODEL} in BF16, with five times the bytes to read a token.\n"
                "At first it gets only copies of the requests, and its answers are dropped."
            )
            spec: Manifest = {"replicas": 1, "gateway": workload.GATEWAY, "slo": slo}
            self.watch.cluster.apply(workload.deployment(self.watch.name, workload.SLOWER_MODEL, "checkpoint", **spec))
            status = self.until("the rollback", self.rolled_back, START_TIMEOUT_SECONDS)
            self.display.say(ready_summary(status))
            enough = len(self.user.completions) + 3
            wait_for("the canary to go", lambda: len(self.watch.pods()) == 1, timeout=120, interval=2)
            wait_for("responses from the stable revision", lambda: len(self.user.completions) >= enough, timeout=120)
            return self.watch.status()

    def show_events(self) -> list[DeploymentEvent]:
        with self.display.step("8/8 Read why, in the events"):
            events = self.watch.events()
            for event in events:
                self.display.say(f"{event.time[11:19]}  {event.reason:<15} {event.message}")
            return events

    @staticmethod
    def rolled_back(status: Status) -> bool:
        if status.latest_revision and status.latest_revision == status.stable_revision:
            raise SandboxError("The slower revision was promoted.")
        return bool(status.latest_revision and status.rejection(status.latest_revision))

    def until(self, what: str, reached: Callable[[Status], object], timeout: float = 300) -> Status:
        def check_and_show(status: Status) -> object:
            self.require_no_failure()
            state = self.describe_speculation(status) if is_condition_true(status, "Ready") else ready_summary(status)
            self.display.status(f"{len(self.user.completions)} completed, {len(self.user.failures)} failed | {state}")
            return reached(status)

        return self.watch.until(what, check_and_show, timeout)

    def report_k(self, status: Status) -> int:
        self.display.say(self.describe_speculation(status))
        return status.k or 0

    def describe_speculation(self, status: Status) -> str:
        acceptance = "unknown" if status.acceptance_rate is None else f"{status.acceptance_rate:.2f}"
        recent = self.user.completions[-3:]
        speed = f", {milliseconds_per_token(recent):.1f} ms a token" if recent else ""
        return f"K = {status.k}, acceptance {acceptance}{speed}"

    def require_no_failure(self) -> None:
        if self.user.failures:
            raise SandboxError(f"A request failed: {self.user.failures[0]}")
