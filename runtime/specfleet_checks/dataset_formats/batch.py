"""The lines of an OpenAI batch. Each is a whole request, so it keeps all its messages, even a closing assistant's."""

from specfleet_checks.dataset_formats.fine_tuning import with_functions_as_tools
from specfleet_checks.dataset_formats.records import BadRecord, Record, without
from specfleet_checks.dataset_formats.responses import to_chat_body
from specfleet_protocol.openai import CHAT_PATH, COMPLETIONS_PATH
from specfleet_protocol.openai_responses import RESPONSES_PATH

_PATHS = (CHAT_PATH, COMPLETIONS_PATH, RESPONSES_PATH)
_ENVELOPE = ("custom_id", "method", "url", "body")
_CHOSEN_BY_THE_COMMAND = ("model", "stream", "stream_options")


def is_request(record: Record) -> bool:
    return "custom_id" in record and "body" in record


def is_completion_request(record: Record) -> bool:
    """Whether the line asks for a bare text to be continued, with no chat template."""
    return is_request(record) and _path(record) == COMPLETIONS_PATH


def convert(record: Record) -> Record:
    path = _path(record)
    if path not in _PATHS:
        raise BadRecord(f'"url" must be {" or ".join(_PATHS)}')
    if not isinstance(record["body"], dict):
        raise BadRecord('"body" must be an object')
    body = {name: value for name, value in record["body"].items() if value is not None}
    body = without(body, _CHOSEN_BY_THE_COMMAND)

    extra = without(record, _ENVELOPE)
    if path == RESPONSES_PATH:
        body, unconverted = to_chat_body(body)
        extra |= {f"body.{name}": value for name, value in unconverted.items()}

    prompt: Record
    if path == COMPLETIONS_PATH:
        prompt = {"prompt": _only_text(body)}
    elif "messages" in body:
        body = with_functions_as_tools(body)
        prompt = {"messages": body["messages"]}
    else:
        raise BadRecord('"body" must be an object with "messages"')

    options = without(body, prompt)
    if options.get("n") == 1:
        del options["n"]
    own_options = extra.get("options", {})
    if not isinstance(own_options, dict):
        raise BadRecord('"options" must be an object')
    return {"id": record["custom_id"], **extra, **prompt, "options": options | own_options}


def _path(record: Record) -> str:
    """Azure's files leave out the version."""
    return "/v1" + str(record.get("url")).removeprefix("/v1")


def _only_text(body: Record) -> str:
    match body.get("prompt"):
        case str(text) | [str(text)]:
            return text
    raise BadRecord('"body" must have one text as its "prompt", and not several or token ids')
