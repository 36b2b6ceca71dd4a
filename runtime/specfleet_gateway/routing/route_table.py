"""The revisions and fallbacks in force, and the order in which a request tries them."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from specfleet_api.routes import DEFAULT_LATENCY_LIMIT, Backend, Fallback, Mirror, Routes
from specfleet_gateway.routing.circuit_breaker import CircuitBreaker
from specfleet_gateway.routing.load_balancer import WeightedRoundRobin
from specfleet_gateway.routing.pins import CertificatePins
from specfleet_gateway.routing.upstream import Upstream
from specfleet_serving.auth.key_sources import is_well_formed, read_keys, source_of

MAX_ATTEMPTS_PER_REVISION = 2  # A revision's pods tend to fail together, so the next route comes before a third pod.

log = logging.getLogger(__name__)


@dataclass(eq=False)
class RevisionRoute:
    name: str
    breaker: CircuitBreaker
    weight: float = 0
    pods: list[Upstream] = field(default_factory=list)


@dataclass(frozen=True)
class MirrorRoute:
    spec: Mirror
    pod: Upstream


def read_fallback_key(fallback: Fallback) -> str | None:
    """Of several keys it takes the first, so that the gateway can share a Secret with the fallback's own server."""
    if fallback.key_variable is None:
        return None
    keys = read_keys(source_of(fallback.key_variable))
    if not keys or not all(map(is_well_formed, keys)):
        # The message does not name the variable, since a key is easily pasted in place of its name.
        raise ValueError(f"The key variable of {fallback.url} must be set, to printable ASCII with no spaces")
    return keys[0]


class RouteTable:
    def __init__(self) -> None:
        self.revisions: dict[str, RevisionRoute] = {}
        self.fallbacks: list[Upstream] = []
        self.mirror: MirrorRoute | None = None  # Its pod is in no revision, so no client's request can reach it.
        self.latency_limit_seconds = DEFAULT_LATENCY_LIMIT
        self._configured_fallbacks: list[Upstream] = []  # These include the ones that are left out for lack of a key.
        self._keyless_fallbacks: set[Upstream] = set()
        self._round_robin = WeightedRoundRobin()

    @property
    def pods(self) -> list[Upstream]:
        """Those that may answer clients."""
        return [pod for revision in self.revisions.values() for pod in revision.pods]

    @property
    def upstreams(self) -> list[Upstream]:
        mirrored = [self.mirror.pod] if self.mirror else []
        return self.pods + mirrored + self.fallbacks

    def apply(self, routes: Routes, pins_by_file: Mapping[str, CertificatePins]) -> None:
        """An upstream or a revision that stays in the routes keeps its state, such as its health and its circuit."""
        previous = {(old.route, old.spec): old for old in (*self.upstreams, *self._configured_fallbacks)}

        def reuse_or_create(route: str, spec: Backend | Fallback) -> Upstream:
            return previous.pop((route, spec), None) or Upstream(route, spec)

        revisions = {}
        for spec in routes.revisions:
            revision = self.revisions.get(spec.name) or RevisionRoute(spec.name, CircuitBreaker(spec.name))
            revision.weight = spec.weight
            revision.pods = [reuse_or_create(spec.name, backend) for backend in dict.fromkeys(spec.backends)]
            for pod in revision.pods:
                pod.pins = pins_by_file.get(spec.certificate or "")
            revisions[spec.name] = revision
        self.revisions = revisions

        self.mirror = None
        if routes.mirror and routes.mirror.revision not in revisions:
            self.mirror = MirrorRoute(routes.mirror, reuse_or_create(routes.mirror.revision, routes.mirror.backend))
            self.mirror.pod.pins = pins_by_file.get(routes.mirror.certificate or "")
        self.latency_limit_seconds = routes.latency_limit

        self._configured_fallbacks = [
            reuse_or_create(f"fallback-{number}", fallback) for number, fallback in enumerate(routes.fallbacks, 1)
        ]
        self.reload_fallback_keys()

        for removed in previous.values():
            removed.is_listed = False

    def reload_fallback_keys(self) -> None:
        """A fallback whose key is missing or malformed is left out until it has one again."""
        keyless = set()
        for fallback in self._configured_fallbacks:
            assert isinstance(fallback.spec, Fallback)
            try:
                fallback.api_key = read_fallback_key(fallback.spec)
            except ValueError as error:
                if fallback not in self._keyless_fallbacks:
                    log.error("%s; leaving that fallback out.", error)
                keyless.add(fallback)
            fallback.is_listed = fallback not in keyless
        self._keyless_fallbacks = keyless
        self.fallbacks = [fallback for fallback in self._configured_fallbacks if fallback.is_listed]

    def any_upstream_is_up(self, include_fallbacks: bool) -> bool:
        tiers = self._priority_tiers(None, lambda _: include_fallbacks)
        return any(upstream.is_up for tier in tiers for upstream in tier)

    def revision_with_breaker(self, upstream: Upstream) -> RevisionRoute | None:
        """A pod's revision, if its circuit breaker is in use. With no fallback, opening it would change nothing."""
        return self.revisions.get(upstream.route) if self.fallbacks and not upstream.is_fallback else None

    def next_revision(self) -> str | None:
        weights = self._weights()
        return self._round_robin.next(weights) if weights else None

    def shuffle_revisions(self) -> None:
        """Called after a 4xx response, so that refusals fall on the revisions in proportion to their weights.

        A client that repeats a pattern of good and bad requests could otherwise send every bad one to the canary.
        """
        weights = self._weights()
        if len(weights) > 1:
            self._round_robin.skip_randomly(weights)

    def candidates(
        self, revision_name: str | None, tried: Sequence[Upstream], may_use_fallback: Callable[[Upstream], bool]
    ) -> list[Upstream]:
        """The upstreams to choose among for a request's next attempt. They are all of one route."""
        tiers = []
        for tier in self._priority_tiers(revision_name, may_use_fallback):
            untried = [upstream for upstream in tier if upstream not in tried]
            if untried:
                tiers.append(untried)

        tried_routes = [upstream.route for upstream in tried]
        preferred_tiers = [tier for tier in tiers if tried_routes.count(tier[0].route) < MAX_ATTEMPTS_PER_REVISION]
        for tier in preferred_tiers + tiers:
            available = [upstream for upstream in tier if upstream.is_available]
            if available:
                return available

        # The last resort is an upstream that seems to be down.
        return tiers[0] if tiers else []

    def _priority_tiers(
        self, revision_name: str | None, may_use_fallback: Callable[[Upstream], bool]
    ) -> Iterator[list[Upstream]]:
        """The request's own revision, those with at least its weight, each fallback, and then the other revisions.

        So a canary fails over to the stable revision, but the stable revision fails over to a fallback first.
        """
        fallbacks = [fallback for fallback in self.fallbacks if may_use_fallback(fallback)]
        revisions = [revision for revision in self.revisions.values() if revision.weight]
        revisions.sort(key=lambda revision: (revision.name != revision_name, -revision.weight))

        before_fallbacks = revisions
        if revisions and revisions[0].name == revision_name:
            before_fallbacks = [revision for revision in revisions if revision.weight >= revisions[0].weight]
            if fallbacks:
                before_fallbacks = [revision for revision in before_fallbacks if not revision.breaker.is_open]

        yield from (revision.pods for revision in before_fallbacks)
        yield from ([fallback] for fallback in fallbacks)
        yield from (revision.pods for revision in revisions if revision not in before_fallbacks)

    def _weights(self) -> dict[str, float]:
        return {name: revision.weight for name, revision in self.revisions.items() if revision.weight and revision.pods}
