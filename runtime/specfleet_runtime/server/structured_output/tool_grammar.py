"""The grammar of a completion that may, or must, call tools. It is written in llguidance's dialect of Lark."""

from collections.abc import Iterable, Mapping, Sequence

from specfleet_runtime.server.outputs.reasoning_parser import ReasoningBlock
from specfleet_runtime.server.outputs.tools.formats import CALL_INDEX_PATTERN, ToolFormat
from specfleet_runtime.server.structured_output.added_tokens import AddedTokens, lark_string
from specfleet_runtime.server.structured_output.reasoning_grammar import ContentGrammar


class ToolGrammar:
    def __init__(self, tool_format: ToolFormat, added_tokens: AddedTokens) -> None:
        self._format = tool_format
        self._added_tokens = added_tokens
        parts = [
            *tool_format.start_tags,
            tool_format.header_prefix,
            *tool_format.headers,
            tool_format.call_end,
            tool_format.after_calls,
            tool_format.optional_ending,
            tool_format.syntax.render({"name": "value"}),
        ]
        self.tag_tokens = added_tokens.found_in("".join(parts))

    def write(
        self,
        functions: Mapping[str, str],
        parallel: bool,
        instead_of_calls: str | bool,
        reasoning: ReasoningBlock | None,
    ) -> ContentGrammar:
        """`functions` has the rule for each function's arguments, by its name.

        `instead_of_calls` is what the model may write instead: any text if True, nothing if False, or an expression.
        """
        rules = self._call_rules(functions, parallel)
        if instead_of_calls is False:
            return ContentGrammar(rules, "opening calls")
        if instead_of_calls is not True:
            return ContentGrammar(rules, f"opening calls | {instead_of_calls}")
        if self._format.needs_start_tag:
            return self._text_then_calls(rules, reasoning)
        return self._text_or_calls(rules, functions, reasoning)

    def _call_rules(self, functions: Mapping[str, str], parallel: bool) -> list[str]:
        tool_format = self._format
        header_prefix = self._text_expression(tool_format.header_prefix)
        more_calls = ""
        if parallel and tool_format.separator is not None:
            more_calls = f"({self._text_expression(tool_format.separator)} {header_prefix} call)*"
        call_id = "ID?" if tool_format.call_ids == "short" and tool_format.call_end else ""
        gap = r"/[ \n]/?" if tool_format.before_calls == "[" else ""
        ending = self._any_text(["", tool_format.optional_ending]) if tool_format.optional_ending else ""

        calls = []
        for name, arguments in functions.items():
            headers = [" INDEX ".join(map(self._text_expression, parts)) for parts in tool_format.headers_for(name)]
            calls.append(f"({' | '.join(headers)}) {arguments}")
        return [
            f"opening: {self._any_text(tool_format.start_tags)}",
            f"calls: {gap} {self._text_expression(tool_format.before_calls)} {header_prefix} calls_after_lead",
            f"calls_after_lead: call {more_calls} {self._text_expression(tool_format.after_calls)} {ending}",
            f"call: function {call_id} {self._text_expression(tool_format.call_end)}",
            f"function: {' | '.join(calls)}",
            r'ID: /, "id": "[A-Za-z0-9]{9}"/',
            f"INDEX: /{CALL_INDEX_PATTERN}/",
        ]

    def _text_or_calls(
        self, rules: list[str], names: Iterable[str], reasoning: ReasoningBlock | None
    ) -> ContentGrammar:
        """For a format with no start tag, where text may begin in any way but as a call does."""
        starts = [*filter(None, self._format.start_tags)]
        for name in names:
            starts += self._format.header_starts(name)
        if reasoning:
            starts += ["\n", " "]  # As text, the gap after the reasoning would hide the call that follows it.
        text = f"TEXT: /(?s:.+)/ & ~(({' | '.join(map(lark_string, starts))}) /(?s:.*)/)"
        return ContentGrammar([*rules, text], "opening calls | TEXT", is_free_text=True)

    def _text_then_calls(self, rules: list[str], reasoning: ReasoningBlock | None) -> ContentGrammar:
        """For a format with a start tag, where any text may come before the calls."""
        tool_format = self._format
        added_tokens = self._added_tokens
        content_tokens = added_tokens.visible - {*tool_format.start_tags, tool_format.header_prefix}

        # The parser sees only text, so a start tag that is spelt out in ordinary tokens must count too.
        endings = ["TEXT?", "spelt_opening calls"]
        rules = [*rules, "TEXT: /(?s:.+)/", _rule_up_to("spelt_opening", tool_format.start_tags)]
        if added_tokens.any_token(tool_format.start_tags):
            endings.append(f"TEXT? {added_tokens.any_token(tool_format.start_tags)} calls")
        if tool_format.header_prefix:
            endings.append("spelt_lead calls_after_lead")
            rules.append(_rule_up_to("spelt_lead", [tool_format.header_prefix]))
        if added_tokens.any_token([tool_format.header_prefix]):
            endings.append(f"TEXT? {added_tokens.any_token([tool_format.header_prefix])} calls_after_lead")
        rules += [
            f"prose: {added_tokens.interleaved_with_text('TEXT', content_tokens)} ending",
            f"ending: {' | '.join(endings)}",
        ]

        if reasoning is None or reasoning.start_tag not in content_tokens:
            return ContentGrammar(rules, "prose", is_free_text=True)

        # The token that starts a reasoning block is content only after some other text.
        alternatives = ["ending", f"NOT_A_GAP {added_tokens.any_token([reasoning.start_tag])} prose"]
        if content_tokens - {reasoning.start_tag}:
            alternatives.append(f"TEXT? {added_tokens.any_token(content_tokens - {reasoning.start_tag})} prose")
        rules.append("NOT_A_GAP: TEXT & ~GAP")
        return ContentGrammar(rules, "prose", without_reasoning=" | ".join(alternatives), is_free_text=True)

    def _any_text(self, texts: Sequence[str]) -> str:
        """An empty first text makes the whole expression optional."""
        alternatives = " | ".join(self._text_expression(text) for text in texts if text)
        return f"({alternatives})" if texts[0] else f"({alternatives})?"

    def _text_expression(self, text: str) -> str:
        return self._added_tokens.text_expression(text, self.tag_tokens)


def _rule_up_to(name: str, endings: Iterable[str]) -> str:
    """A rule for any text up to and including the first of these endings."""
    return f"{name}[lazy]: /(?s:.*)/ ({' | '.join(map(lark_string, endings))})"
