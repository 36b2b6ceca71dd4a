"""What telemetry knows about one generation request, from its arrival to its end."""

from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus

from grpc.aio import InternalError

from specfleet_protocol.errors import RequestError
from specfleet_protocol.request import GenerationRequest
from specfleet_runtime.server.outputs.collector import OutputCollector
from specfleet_runtime.server.outputs.output_processor import CompletionState
from specfleet_serving.observability.access_log import CANCELLED


@dataclass
class RequestRecord:
    """A request that is refused early leaves the later fields unset. Times are on the monotonic clock."""

    is_chat: bool
    headers: Mapping[str, str]
    arrived: float
    request_id: str = ""
    response_id: str = ""
    request: GenerationRequest | None = None
    model: str = ""  # It is a served name, and never whatever a client sent.
    collector: OutputCollector | None = None
    submitted: float = 0
    ended: float = 0
    error: str = ""

    @property
    def operation(self) -> str:
        return "chat" if self.is_chat else "text_completion"

    @property
    def completions(self) -> list[CompletionState]:
        return self.collector.completions if self.collector else []

    @property
    def first_token_time(self) -> float | None:
        times = [completion.first_delivery for completion in self.completions]
        return min((time for time in times if time is not None), default=None)

    def end(self, now: float, raised: BaseException | None) -> None:
        """A successful request ends with its last token, however slowly its client reads."""
        if self.completions and all(completion.finish_reason for completion in self.completions):
            self.ended = max(completion.last_delivery for completion in self.completions)
            return
        self.ended = now
        # A stream reports its error as an event and raises nothing. A client that leaves cancels its handler or
        # fails a write.
        fault = (self.collector and self.collector.error) or raised
        if isinstance(fault, RequestError):
            self.error = fault.label
        elif isinstance(fault, Exception) and not isinstance(fault, ConnectionError | InternalError):
            self.error = str(HTTPStatus.INTERNAL_SERVER_ERROR.value)
        else:
            self.error = CANCELLED
