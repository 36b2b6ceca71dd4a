"""The commands that wait for room in the pipe to the engine, which reads that pipe only once in each step."""

from collections import OrderedDict, deque

from specfleet_runtime.engine.messages import AbortRequest, AddRequest, EngineCommand

LONG_REQUEST_SIZE = 1024  # tokens of the prompt plus characters of the grammar


class CommandQueue:
    """Short requests go before long ones, and the first completion of every request before anyone's further ones.

    A request for n completions sends its prompt n times, which would otherwise delay the next request by many steps.
    """

    def __init__(self) -> None:
        self._short: deque[EngineCommand] = deque()
        self._long: OrderedDict[int, AddRequest] = OrderedDict()
        self._further_completions: OrderedDict[int, AddRequest] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._short or self._long or self._further_completions)

    def push(self, command: EngineCommand) -> None:
        match command:
            case AddRequest() if command.parent_id is not None:
                self._further_completions[command.request_id] = command
            case AddRequest() if _is_long(command):
                self._long[command.request_id] = command
            # The engine never hears of a request that is aborted here, and its prompt is freed at once.
            case AbortRequest() if command.request_id in self._further_completions:
                del self._further_completions[command.request_id]
            case AbortRequest() if command.request_id in self._long:
                del self._long[command.request_id]
            case _:
                self._short.append(command)

    def pop(self) -> EngineCommand:
        if self._short:
            return self._short.popleft()
        _, command = (self._long or self._further_completions).popitem(last=False)
        return command


def _is_long(request: AddRequest) -> bool:
    if request.lookahead:
        return False  # It is a draft pool's request, which its `CommitTokens` must not overtake.
    return len(request.prompt) + len(request.output_tokens) + len(request.sampling.grammar or "") > LONG_REQUEST_SIZE
