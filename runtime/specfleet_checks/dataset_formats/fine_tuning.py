"""OpenAI's fine-tuning records: a conversation with its response, and its tools beside it."""

from typing import Any, TypeGuard

from specfleet_checks.dataset_formats.records import BadRecord, Record, make_call_id, parse_json, tool_call, without

# A record has these fields of the request beside its messages.
TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")

_PREFERENCE_OUTPUTS = ("preferred_output", "non_preferred_output")


def convert(record: Record) -> Record:
    """The response is ours to generate, so the record's own is left out."""
    if isinstance(record.get("input"), dict) and "preferred_output" in record:
        record = without(record, ["input", *_PREFERENCE_OUTPUTS]) | record["input"]
    record = _with_tools_as_options(with_functions_as_tools(record))

    messages = record.get("messages")
    if not is_message_list(messages):
        return record
    options = record.get("options")
    continues_final_message = isinstance(options, dict) and options.get("continue_final_message")
    if len(messages) > 1 and messages[-1]["role"] == "assistant" and not continues_final_message:
        messages = messages[:-1]
    return record | {"messages": [without(message, ["weight"]) for message in messages]}  # It only steers a loss.


def is_message_list(messages: Any) -> TypeGuard[list[Record]]:
    return isinstance(messages, list) and all(isinstance(message, dict) and "role" in message for message in messages)


def with_functions_as_tools(request: Record) -> Record:
    """Rewrites OpenAI's older form of tools, which servers no longer take."""
    request = dict(request)
    if request.get("functions") and not request.get("tools"):
        request["tools"] = _openai_tools(request.pop("functions"))
        match request.pop("function_call", None):
            case {"name": name}:
                request["tool_choice"] = {"type": "function", "function": {"name": name}}
            case str(mode):
                request["tool_choice"] = mode
    if is_message_list(request.get("messages")):
        request["messages"] = _with_function_calls_as_tool_calls(request["messages"])
    return request


def _with_function_calls_as_tool_calls(messages: list[Record]) -> list[Record]:
    converted = []
    call_id = None
    for number, message in enumerate(messages, 1):
        match message:
            case {"function_call": {"name": str(name), "arguments": arguments}}:
                call_id = make_call_id(number)
                calls = [tool_call(call_id, name, arguments)]
                converted.append(without(message, ["function_call"]) | {"tool_calls": calls})
            case {"role": "function"} if call_id:
                converted.append(message | {"role": "tool", "tool_call_id": call_id})
            case _:
                converted.append(message)
    return converted


def _with_tools_as_options(record: Record) -> Record:
    options = record.get("options", {})
    tool_options = {name: record[name] for name in TOOL_FIELDS if record.get(name) not in (None, "", "[]", [])}
    if "tools" in tool_options:
        tool_options["tools"] = _openai_tools(tool_options["tools"])

    converted = without(record, TOOL_FIELDS)
    if tool_options and isinstance(options, dict | None):
        converted["options"] = tool_options | (options or {})
    return converted


def _openai_tools(tools: Any) -> list[Record]:
    """ShareGPT and CSV files hold the list as JSON text, and ShareGPT leaves out the wrapper round each function."""
    if isinstance(tools, str):
        tools = parse_json(tools, '"tools"')
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRecord('"tools" must be a list of objects')
    return [tool if "function" in tool else {"type": "function", "function": without(tool, ["type"])} for tool in tools]
