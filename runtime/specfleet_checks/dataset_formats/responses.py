"""Rewrites a request to /v1/responses as the chat that the server would make of it, which any peer can take too."""

from specfleet_checks.dataset_formats.records import BadRecord, Record, tool_call, without
from specfleet_protocol.conversation import ChatMessage, Conversation, ToolDefinition
from specfleet_protocol.errors import RequestError

# These are rewritten. Chat has a `reasoning` and a `top_logprobs` too, but they mean something else.
_CONVERTED = ("input", "instructions", "tools", "tool_choice", "parallel_tool_calls", "text", "reasoning")
_CHAT_NAMES = {"max_output_tokens": "max_tokens"}


def to_chat_body(body: Record) -> tuple[Record, Record]:
    """Returns the chat's body, and the fields that have no counterpart in it."""
    # Building these classes is slow, and few files need them.
    from specfleet_protocol.openai.requests import ChatRequest
    from specfleet_protocol.openai_responses.requests import ResponsesRequest
    from specfleet_protocol.openai_responses.tools import OptionalHostedTool

    try:
        request = ResponsesRequest.from_fields(body)
        conversation = request.to_conversation()
    except RequestError as error:
        raise BadRecord(f'in "body", {error.message.removesuffix(".")}') from None

    others = {_CHAT_NAMES.get(name, name): value for name, value in without(body, _CONVERTED).items()}
    chat = {name: value for name, value in others.items() if name in ChatRequest.model_fields.keys() - {"top_logprobs"}}
    unconverted = without(others, chat)
    unconverted |= {f"tools.{tool.type}": tool.type for tool in request.tools if isinstance(tool, OptionalHostedTool)}

    chat["messages"] = list(map(_message, conversation.messages))
    chat |= _tool_fields(conversation)
    if conversation.reasoning_effort:
        chat["reasoning_effort"] = conversation.reasoning_effort
    if request.text.format.type == "json_schema":
        chat["response_format"] = {"type": "json_schema", "json_schema": without(body["text"]["format"], ["type"])}
    elif request.text.format.type == "json_object":
        chat["response_format"] = {"type": "json_object"}
    return chat, unconverted


def _message(message: ChatMessage) -> Record:
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_calls": [tool_call(call.call_id, call.name, call.arguments) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
    }
    return {"role": message.role, "content": message.content} | {
        name: value for name, value in optional.items() if value
    }


def _tool_fields(conversation: Conversation) -> Record:
    if not conversation.tools:
        return {}
    fields: Record = {"tools": list(map(_tool, conversation.tools))}
    policy = conversation.tool_policy
    if policy.forced_name:
        fields["tool_choice"] = {"type": "function", "function": {"name": policy.forced_name}}
    elif policy.mode != "auto":
        fields["tool_choice"] = policy.mode
    if not policy.allows_parallel_calls:
        fields["parallel_tool_calls"] = False
    return fields


def _tool(tool: ToolDefinition) -> Record:
    function: Record = {"name": tool.name, "parameters": tool.parameters}
    if tool.description:
        function["description"] = tool.description
    if tool.strict:
        function["strict"] = True
    return {"type": "function", "function": function}
