"""The grammar of a completion of gpt-oss, whose messages `outputs/harmony_parser.py` describes."""

from collections.abc import Mapping
from functools import partial

from specfleet_runtime.server.outputs.harmony_parser import (
    CHANNEL,
    CONSTRAIN,
    END,
    HARMONY_TAGS,
    MESSAGE,
    REASONING_HEADER,
    START,
)
from specfleet_runtime.server.outputs.reasoning_parser import ReasoningBlock
from specfleet_runtime.server.outputs.tools.formats import HARMONY
from specfleet_runtime.server.structured_output.added_tokens import AddedTokens
from specfleet_runtime.server.structured_output.reasoning_grammar import ContentGrammar
from specfleet_runtime.server.structured_output.unquoted_strings import text_without

# The tool parser sees only text, so content must not spell out what would start a call.
FREE_CONTENT = ContentGrammar([f"TEXT: {text_without(HARMONY.start_tags[0])}"], "TEXT", is_free_text=True)


def harmony_grammar(
    content: ContentGrammar | None,
    functions: Mapping[str, str],
    reasoning: ReasoningBlock | None,
    added_tokens: AddedTokens,
) -> str:
    """The model reasons as long as it likes. It then writes `content` in a final message, or calls one function.

    `functions` has the rule for each function's arguments, by its name. Without `content`, the model must call one.
    """
    text = partial(added_tokens.text_expression, tokens=HARMONY_TAGS)
    rules = [
        f"next_header: {text(f'{END}{START}assistant')}",
        f"thought: {text(REASONING_HEADER)} THOUGHT? next_header",
        "THOUGHT: /(?s:.+)/",
        # The model names the type of a message that is JSON, or some other format.
        f'content_type: (" json" | " code" | " "? {text(CONSTRAIN)} /[A-Za-z_]{{1,16}}/)?',
    ]
    earlier_messages = ["thought"]
    last_messages = []
    if content:
        rules += [*content.rules, f"answer: {content.expression}"]
        last_messages.append(f"{text(f'{CHANNEL}final')} content_type {text(MESSAGE)} answer")
    if content and content.is_free_text:
        earlier_messages.append(f"{text(f'{CHANNEL}commentary{MESSAGE}')} answer next_header")

    # The recipient stands either before or after the channel.
    rules.append(f'call_channel: {text(CHANNEL)} ("commentary" | "analysis")')
    for name, arguments in functions.items():
        recipient = text(f" to=functions.{name}")
        header = f"(call_channel {recipient} | {recipient} call_channel) content_type {text(MESSAGE)}"
        last_messages.append(f"{header} {arguments}")
    rules.append(f"messages: ({' | '.join(earlier_messages)})* ({' | '.join(last_messages)})")

    if reasoning is None:  # The prompt ends inside the final message.
        start = "answer" if content else "next_header messages"
    else:
        start = "THOUGHT? next_header messages" if reasoning.is_open else "messages"
    return "\n".join([f"start: {start}", *rules])
