"""The simulated cluster, with clients whose requests a Service or a gateway shares out among its pods."""

import math
import random
from collections import Counter
from dataclasses import dataclass, field

from gated_fleet import GatedFleet
from pod_model import SimulatedRequest
from specfleet_api.mirror import PairOutcome

MIN_WEIGHT = 1e-9  # `random.choices` refuses weights that are all zero.
# By the cause for which the canary refused a request that stable answered. Any other cause is REFUSED.
OUTCOME_BY_CAUSE = {
    None: PairOutcome.SAME,
    "api_key": PairOutcome.UNCOMPARED,
    "unknown_model": PairOutcome.NOT_FOUND,
    "other_endpoint": PairOutcome.NOT_FOUND,
    "queue_full": PairOutcome.SHED,
    "overloaded": PairOutcome.SHED,
}


@dataclass
class SimulatedClient:
    request: SimulatedRequest
    per_second: float = 1.0
    # It stays with one pod for this many seconds, whatever the responses are. Real pods allow 2 s over gRPC, and over
    # HTTP they end the connection at each refusal.
    connection_age: float = 0.0
    burst: tuple = (1.0, 1.0)  # The seconds for which it sends, and the period with which that repeats.
    pod: str | None = None
    connected_at: float = 0.0
    refused: Counter = field(default_factory=Counter)  # By cause.


@dataclass
class ServedFleet(GatedFleet):
    seed: int = 0
    clients: list = field(default_factory=list)

    def __post_init__(self):
        super().__post_init__()
        self.random = random.Random(self.seed)
        self.traffic = False  # All traffic comes from the clients.

    def add_client(self, per_second=1.0, connection_age=0.0, burst=(1.0, 1.0), **request):
        client = SimulatedClient(SimulatedRequest(**request), per_second, connection_age, burst)
        self.clients.append(client)
        return client

    def tick(self):
        serving = {name: pod for name, pod in self.pods.items() if pod.replica.is_serving}
        if serving:
            for client in self.clients:
                for _ in range(self._num_requests_due(client)):
                    self._send(client, serving)
        super().tick()

    def _num_requests_due(self, client):
        active_seconds, period_seconds = client.burst
        if self.now % period_seconds >= active_seconds:
            return 0
        # Rounding at random keeps the mean rate exact.
        return math.floor(client.per_second * self.tick_seconds + self.random.random())

    def _send(self, client, serving):
        if client.pod not in serving or self.now - client.connected_at >= client.connection_age:
            client.pod = self._route(serving)
            client.connected_at = self.now
        pod = serving[client.pod]
        refusal_cause = pod.counters.handle(client.request, self.behaviour_of(pod))
        if refusal_cause:
            client.refused[refusal_cause] += 1

        canary = self.mirrored_pod()
        if canary and client.pod == self.mirror.source_pod:
            canary_cause = canary.counters.handle(client.request, self.behaviour_of(canary))
            outcome = OUTCOME_BY_CAUSE.get(canary_cause, PairOutcome.REFUSED)
            self.count_pair(PairOutcome.UNCOMPARED if refusal_cause else outcome)

    def _route(self, serving):
        if not self.gateway.is_selected:
            return self.random.choice(list(serving))
        revisions = [pod.replica.revision for pod in serving.values()]
        num_pods = Counter(revisions)
        shares = self.status.gateway.weights
        weights = [shares.get(revision, 0) / num_pods[revision] or MIN_WEIGHT for revision in revisions]
        return self.random.choices(list(serving), weights)[0]
