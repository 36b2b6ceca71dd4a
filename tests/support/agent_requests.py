"""Requests to /v1/responses and /v1/messages with a text in every place that can hold one, as agents send them."""

from specfleet_protocol.outputs import CompletionDelta, ToolCallDelta, Usage

USAGE = Usage(prompt_tokens=70, completion_tokens=9, cached_tokens=64, reasoning_tokens=2)


def _schema(text):
    return {"type": "object", "properties": {"to": {"enum": [text], "description": text}}}


def responses_request(text):
    return {
        "model": "m",
        "instructions": f"instructions {text}",
        "input": [
            {"role": "developer", "content": f"developer {text}"},
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": f"user {text}"}]},
            {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": f"summary {text}"}]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": f"thought {text}"}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": f"said {text}", "annotations": []}]},
            {"role": "assistant", "content": [{"type": "refusal", "refusal": f"refused {text}"}]},
            {"type": "function_call", "call_id": "a", "name": "mail", "arguments": f'{{"to": "{text}"}}'},
            {
                "type": "function_call",
                "call_id": "b",
                "namespace": "crm",
                "name": "find",
                "arguments": f'{{"to": "{text}',
            },
            {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": f"patch {text}"},
            {"type": "function_call_output", "call_id": "a", "output": f"result {text}"},
            {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": text}]},
            {"type": "custom_tool_call_output", "call_id": "c", "output": f"patched {text}"},
        ],
        "tools": [
            {"type": "function", "name": "mail", "description": text, "parameters": _schema(text), "strict": None},
            {"type": "namespace", "name": "crm", "description": text, "tools": [{"type": "function", "name": "find"}]},
            {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": text}},
            {"type": "web_search", "external_web_access": False},
        ],
        "text": {"format": {"type": "json_schema", "name": "answer", "schema": _schema(text)}},
        "reasoning": {"effort": "low", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "stop": [text],
        "chat_template_kwargs": {"owner": text},
        "metadata": {"owner": text},
        "client_metadata": {text: "owner"},
        "user": text,
        "prompt_cache_key": text,
        "store": True,
    }


def messages_request(text):
    cached = {"cache_control": {"type": "ephemeral"}}
    document = {"type": "document", "title": f"title {text}", "source": {"type": "text", "data": f"page {text}"}}
    return {
        "model": "m",
        "max_tokens": 32000,
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cch=12345;"},
            {"type": "text", "text": f"system {text}", **cached},
        ],
        "messages": [
            {"role": "user", "content": f"user {text}"},
            {"role": "user", "content": [document]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": f"thought {text}", "signature": "unsigned"},
                    {"type": "redacted_thinking", "data": "opaque"},
                    {"type": "text", "text": f"said {text}", "citations": None},
                    {"type": "tool_use", "id": "a", "name": "mail", "input": {"to": text, text: [text]}},
                    {"type": "tool_use", "id": "b", "name": "mail", "input": {}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "a", "content": f"result {text}", **cached},
                    {"type": "tool_result", "tool_use_id": "b", "content": [document], "is_error": True},
                    {"type": "text", "text": f"more {text}"},
                ],
            },
        ],
        "tools": [
            {"name": "mail", "description": text, "input_schema": _schema(text), "input_examples": [{"to": text}]}
        ],
        "output_config": {"format": {"type": "json_schema", "schema": _schema(text)}},
        "thinking": {"type": "enabled", "budget_tokens": 31999},
        "stop_sequences": [text],
        "metadata": {"user_id": text},
        "context_management": {"edits": []},
    }


REQUESTS = {"/v1/responses": responses_request, "/v1/messages": messages_request}


def delta(text="", reasoning="", call=None, finish_reason=None, tokens=None, stop_reason=None):
    """`call` is a name, which is empty after a call's first delta, and more of the arguments."""
    calls = [ToolCallDelta(0, call[1], id="call_1", name=call[0])] if call else []
    return CompletionDelta(0, text, calls, tokens, finish_reason, stop_reason, USAGE, reasoning)
