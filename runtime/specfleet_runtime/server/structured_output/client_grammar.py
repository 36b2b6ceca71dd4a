"""A grammar that the client wrote, in llguidance's Lark or in GBNF, the EBNF of llama.cpp and XGrammar."""

import re
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

import numpy as np
from llguidance import LLTokenizer
from llguidance.gbnf_to_lark import ASTNode, GbnfToLarkError, GrammarParser, RepetitionNode, RuleRefNode, SequenceNode

from specfleet_protocol.errors import quoted
from specfleet_runtime.sampling.grammar_compiler import explain_error, new_matcher
from specfleet_runtime.server.structured_output.reasoning_grammar import ContentGrammar

MAX_ERROR_LENGTH = 200
MAX_REPETITIONS = 1024  # llguidance's time grows with the cube of their nesting, and nothing else in it bounds that.

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
# A string or a class that is never closed runs to the end of the text, so no character is read twice.
_GBNF_PART = re.compile(
    r'(?P<quoted>"(?:[^"\\]|\\.)*"?|\[(?:[^\]\\]|\\.)*\]?)|(?P<gap>(?:\s|#[^\n]*)+\|?)|\.', re.DOTALL
)
_ESCAPE = re.compile(r"\\(?:[uU](?P<code>(?<=u)[0-9A-Fa-f]{4}|(?<=U)00(?:0[0-9A-Fa-f]|10)[0-9A-Fa-f]{4})|.)", re.DOTALL)
_REPETITION = re.compile(r"[*+]|\{\s*[\d,]|~\s*\d")
_ERROR_POSITION = re.compile(r"^(at )?\d+\(\d+\): ")


class GrammarError(Exception):
    """Its message says what is wrong with the grammar, without a full stop."""


def client_grammar(text: str, tokenizer: LLTokenizer) -> ContentGrammar:
    is_gbnf = _GBNF_RULE.search(text) is not None
    lark = _gbnf_to_lark(text) if is_gbnf else text
    problem = _find_problem(lark, tokenizer)
    if problem:
        # A position in the converted grammar would mean nothing to the client.
        raise GrammarError(_ERROR_POSITION.sub("", problem) if is_gbnf else problem)
    return ContentGrammar([], f"%lark {{\n{lark}\n}}")  # The names of its rules then cannot clash with ours.


def _find_problem(lark: str, tokenizer: LLTokenizer) -> str | None:
    """The grammar is compiled alone, so that an error speaks of the client's own text."""
    if lark.lstrip().startswith("{"):  # llguidance would read this as a list of grammars.
        return "it is JSON, and not GBNF or Lark"
    if len(_REPETITION.findall(lark)) > MAX_REPETITIONS:
        return f"it has more than {MAX_REPETITIONS} repetitions, counting every '*', '+' and '{{n}}' in its text"
    matcher = new_matcher(tokenizer, lark)
    mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    if matcher.is_error():
        error = matcher.get_error()
        if not _ERROR_POSITION.match(error) or "regex parse error" in error:
            return f"it {explain_error(error)}"
        return error.partition("\n")[0][:MAX_ERROR_LENGTH]

    # A draft token that is rejected has to be taken back, which some of llguidance's options forbid.
    matcher.consume_token(int(np.unpackbits(mask, bitorder="little").argmax()))
    matcher.rollback(1)
    if "rollback not supported" in matcher.get_error():
        return "a rule has 'stop' or 'max_tokens', which is not supported; use 'suffix' or 'lazy'"
    return None


def _gbnf_to_lark(text: str) -> str:
    """Makes a terminal of every rule that leads to no recursion.

    llguidance matches a terminal as a whole, but ends it only where it cannot go on, so it would never let `[0-9]+`
    be followed by a digit. Its own converter leaves the root a rule, which exposes even a regular grammar to that.
    """
    try:
        # Without the line break, the parser would read past a backslash at the very end.
        rules = GrammarParser().parse(_GBNF_PART.sub(_plain_gbnf, text) + "\n")
        references = {name: list(_references(rule)) for name, rule in rules.items()}
        if "root" not in rules:
            raise GrammarError("it has no rule named 'root'")

        terminals = _non_recursive({name: {node.name for node in nodes} for name, nodes in references.items()})
        lark_names = {name: f"{'R' if name in terminals else 'r'}{index}" for index, name in enumerate(rules)}
        lines = [f"start: {lark_names['root']}"]
        for name, rule in rules.items():
            for node in references[name]:
                if node.name not in rules:
                    raise GrammarError(f"it uses the rule {quoted(node.name)}, and does not define it")
                node.name = lark_names[node.name]
            body = rule.alternatives.simplify()
            _bracket_nested_repetitions(body)
            lines.append(f"{lark_names[name]}: {body.top_str()}")
    except GbnfToLarkError as error:
        raise GrammarError(f"it is not valid GBNF: {str(error)[:MAX_ERROR_LENGTH]}") from None
    except ValueError:
        raise GrammarError("the count of a repetition is not a usable number") from None
    except RecursionError:
        raise GrammarError("it is nested too deeply") from None
    return "\n".join(lines)


def _plain_gbnf(part: re.Match[str]) -> str:
    """Rewrites what llguidance's parser refuses or misreads: `|` at the start of a line, `\\u` escapes and `.`."""
    if part["quoted"]:
        return _ESCAPE.sub(_plain_escape, part["quoted"])
    if part["gap"]:
        return " |" if part["gap"].endswith("|") and not part["gap"].rpartition("\n")[2].count("#") else part["gap"]
    return r'([^\n] | "\n")'


def _plain_escape(escape: re.Match[str]) -> str:
    if not escape["code"]:
        return escape[0]
    code = int(escape["code"], 16)
    if 0xD800 <= code <= 0xDFFF:
        raise GrammarError(f"{escape[0]} is half of a surrogate pair, and no character")
    return f"\\x{code:02x}" if code < 0x80 else chr(code)


def _bracket_nested_repetitions(node: ASTNode) -> None:
    """llguidance would write `(x+)?` as `x+?`, which its own Lark refuses. It puts brackets round a sequence."""
    for child in node.children():
        _bracket_nested_repetitions(child)
    if isinstance(node, RepetitionNode) and isinstance(node.node, RepetitionNode):
        node.node = SequenceNode([node.node])


def _references(node: ASTNode) -> Iterator[RuleRefNode]:
    if isinstance(node, RuleRefNode):
        yield node
    for child in node.children():
        yield from _references(child)


def _non_recursive(uses: dict[str, set[str]]) -> set[str]:
    """Takes the names that each rule uses, and returns the rules from which no cycle can be reached."""
    sorter = TopologicalSorter(uses)
    with suppress(CycleError):  # The sorter still gives every name that the cycles do not block.
        sorter.prepare()
    names: set[str] = set()
    while ready := sorter.get_ready():
        names.update(ready)
        sorter.done(*ready)
    return names
