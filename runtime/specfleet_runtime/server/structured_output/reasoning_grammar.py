"""Puts a reasoning block before a grammar, so that the constraint applies only once the reasoning has ended."""

from collections.abc import Sequence
from dataclasses import dataclass

from specfleet_runtime.server.outputs.reasoning_parser import GAP, ReasoningBlock
from specfleet_runtime.server.structured_output.added_tokens import AddedTokens, lark_string


@dataclass(frozen=True)
class ContentGrammar:
    """Rules in llguidance's Lark, and the expression over them that matches a completion's content."""

    rules: Sequence[str]
    expression: str
    # This matches the gap and the content, for when an optional gap before `expression` would be ambiguous.
    after_reasoning: str = ""
    # This matches only content that does not open a reasoning block, for when `expression` also matches some that does.
    without_reasoning: str = ""
    is_free_text: bool = False


def pattern_grammar(terminal: str) -> ContentGrammar:
    """For a regex or choices. These may begin with white space, which must not be taken for the gap and dropped."""
    rules = [
        f"FORM: {terminal}",
        r'GAP_AND_FORM: ("\n\n" | " ") FORM | "\n" (FORM & ~/\n(?s:.*)/) | (FORM & ~/[\n ](?s:.*)/)',
    ]
    return ContentGrammar(rules, "FORM", after_reasoning="GAP_AND_FORM")


def to_lark(
    grammar: ContentGrammar, reasoning: ReasoningBlock | None, added_tokens: AddedTokens, tool_tags: set[str]
) -> str:
    """`tool_tags` are the tokens of tool calls, which a model may write in its reasoning even if they are special."""
    if reasoning is None:
        return "\n".join([f"start: {grammar.expression}", *grammar.rules])
    after = grammar.after_reasoning or "GAP? answer"
    if reasoning.is_closed:
        start = after
    elif reasoning.is_open:
        start = "thought"
    else:
        start = f"thought_start thought | {grammar.without_reasoning or 'answer'}"
    reasoning_text = added_tokens.interleaved_with_text(
        "THOUGHT", (added_tokens.visible | tool_tags | {reasoning.start_tag}) - {reasoning.end_tag}
    )
    # Unconstrained content may be left out, so the completion may end inside its reasoning as it would with no grammar.
    unfinished = "| THOUGHT?" if grammar.is_free_text else ""
    rules = [
        f"start: {start}",
        f"answer: {grammar.expression}",
        f"thought: {reasoning_text} (thought_end ({after}) {unfinished})",
        _tag_rule("thought_start", "GAP?", reasoning.start_tag, added_tokens),
        _tag_rule("thought_end", "THOUGHT?", reasoning.end_tag, added_tokens),
        "THOUGHT: /(?s:.+)/",
        f"GAP: /{GAP.pattern}/",
    ]
    return "\n".join([*rules, *grammar.rules])


def _tag_rule(name: str, before: str, tag: str, added_tokens: AddedTokens) -> str:
    """A lazy rule ends at the tag's first occurrence, and wins over any other rule that matches the same text."""
    token = added_tokens.any_token([tag])
    if token:
        return f"{name}: {before} {token}"
    return f"{name}[lazy]: {before} {lark_string(tag)}"
