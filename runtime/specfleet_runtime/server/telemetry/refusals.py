"""Counts refused requests by cause, so that the operator can compare a canary's with the stable revision's."""

from collections import Counter
from collections.abc import Iterator, Sequence
from http import HTTPStatus

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from specfleet_api.refusals import RefusalCause, Refusals, digest_of
from specfleet_protocol.errors import ContextTooLong, RequestError, UnknownModel
from specfleet_protocol.resume.checkpoints import CANNOT_CONTINUE
from specfleet_serving.auth.api_keys import ApiKeys
from specfleet_serving.auth.digest_counter import DigestCounter

LENGTH_BITS = 6  # A length keeps this many leading bits, so it is rounded up by 3% at most.
MAX_LENGTH = 2**32

CAUSE_BY_CODE = {
    "model_not_found": RefusalCause.UNKNOWN_MODEL,
    "context_length_exceeded": RefusalCause.CONTEXT_LENGTH,
    "overloaded": RefusalCause.OVERLOADED,
    "grammar_failed": RefusalCause.UNSUPPORTED,
}
CAUSE_BY_STATUS = {
    HTTPStatus.TOO_MANY_REQUESTS: RefusalCause.QUEUE_FULL,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: RefusalCause.TOO_LARGE,
    HTTPStatus.REQUEST_TIMEOUT: RefusalCause.SLOW_CLIENT,
}


def _cause_of(error: RequestError) -> RefusalCause:
    if error.code in CAUSE_BY_CODE:
        return CAUSE_BY_CODE[error.code]
    if error.status in CAUSE_BY_STATUS:
        return CAUSE_BY_STATUS[error.status]
    return RefusalCause.UNSUPPORTED if error.model_dependent else RefusalCause.MALFORMED


def _length_bucket(tokens: int) -> int:
    """Rounds a length up. Clients choose lengths, so the number of distinct ones must be bounded."""
    tokens = min(tokens, MAX_LENGTH)
    unit = 1 << max(tokens.bit_length() - LENGTH_BITS, 0)
    return (tokens + unit - 1) // unit * unit


class RefusalCounter:
    def __init__(self, served_names: Sequence[str], max_queue: int, keys: ApiKeys | None) -> None:
        self._served_names = list(served_names)
        self._max_queue = max_queue
        self._keys = keys
        self._by_cause: Counter[str] = Counter()
        self._by_length: Counter[int] = Counter()
        self._by_name = DigestCounter()

    def count(self, error: RequestError, is_generation: bool) -> None:
        if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return
        if error.code == CANNOT_CONTINUE:
            return  # No client sees this, and it says nothing about the revision.
        if error.status == HTTPStatus.UNAUTHORIZED:
            return  # ApiKeys has counted it, because over gRPC it never reaches a handler.
        self._by_cause[_cause_of(error) if is_generation else RefusalCause.OTHER_ENDPOINT] += 1
        if is_generation and isinstance(error, ContextTooLong):
            self._by_length[_length_bucket(error.tokens)] += 1
        if isinstance(error, UnknownModel):
            self._by_name.add(digest_of(error.model))

    def _counts(self) -> dict[str, int]:
        counts = {cause.value: self._by_cause[cause] for cause in RefusalCause}
        counts[RefusalCause.API_KEY] = self._keys.num_refusals if self._keys else 0
        return counts

    def stats(self) -> Refusals:
        return Refusals(
            by_cause=self._counts(),
            by_length=dict(self._by_length),
            by_name=self._by_name.by_fingerprint(),
            served_names=self._served_names,
            max_queue=self._max_queue,
            keys=self._keys.stats() if self._keys else None,
        )

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(
            "specfleet_requests_refused", "Requests answered with a 4xx status.", labels=["model_name", "cause"]
        )
        for cause, count in self._counts().items():
            family.add_metric([self._served_names[0], cause], count)
        yield family
