"""The grammar that a request asks for, compiled once here so that a bad one is refused before it reaches the engine."""

import asyncio
import hashlib
from dataclasses import replace
from functools import partial

from cachetools import LRUCache
from llguidance import LLTokenizer, regex_to_lark
from pydantic_core import to_json

from specfleet_protocol.conversation import Conversation, ToolDefinition
from specfleet_protocol.errors import RequestError, quoted
from specfleet_protocol.request import GenerationRequest
from specfleet_runtime.sampling.grammar_compiler import CompilerThreads, estimate_cost, explain_error, new_matcher
from specfleet_runtime.server.outputs.reasoning_parser import ReasoningBlock
from specfleet_runtime.server.outputs.tools.formats import HARMONY, ToolFormat
from specfleet_runtime.server.outputs.tools.syntax import GemmaSyntax, JsonSyntax, XmlSyntax
from specfleet_runtime.server.outputs.tools.xml_parameters import JsonSchema
from specfleet_runtime.server.structured_output.added_tokens import AddedTokens, lark_string
from specfleet_runtime.server.structured_output.client_grammar import GrammarError, client_grammar
from specfleet_runtime.server.structured_output.gemma_writer import GemmaWriter
from specfleet_runtime.server.structured_output.harmony_grammar import FREE_CONTENT, harmony_grammar
from specfleet_runtime.server.structured_output.json_schema.compiler import compile_json_schema
from specfleet_runtime.server.structured_output.json_schema.document import SchemaError
from specfleet_runtime.server.structured_output.reasoning_grammar import ContentGrammar, pattern_grammar, to_lark
from specfleet_runtime.server.structured_output.tool_grammar import ToolGrammar
from specfleet_runtime.server.structured_output.xml_grammar import XmlGrammar

MAX_GRAMMAR_BYTES = 2**19  # This is for all of a request's schemas together.
MAX_FORCED_BYTES = 2**17  # llguidance tokenises forced bytes again for each mask, in the engine's step.
CACHE_BYTES = 2**25  # Recent grammars are cached, since an agent sends the same tools in every turn.
CACHE_ENTRY_BYTES = 512  # This is about what an entry costs beside its text.
ANY_OBJECT: JsonSchema = {"type": "object"}


class GrammarBuilder:
    def __init__(self, ll_tokenizer: LLTokenizer | None, tool_format: ToolFormat, added_tokens: AddedTokens) -> None:
        self._ll_tokenizer = ll_tokenizer
        self._format = tool_format
        self._added_tokens = added_tokens
        self._tool_grammar = ToolGrammar(tool_format, added_tokens)
        self._threads = CompilerThreads()
        self._cache = LRUCache[tuple[object, ...], str](
            CACHE_BYTES, getsizeof=lambda grammar: len(grammar) + CACHE_ENTRY_BYTES
        )

    async def build(
        self, request: GenerationRequest, reasoning: ReasoningBlock | None, tenant: str, caller: bytes
    ) -> str | None:
        """Returns None for a request that needs no grammar. `caller` identifies the API key."""
        param = _constraining_field(request)
        if not param:
            return None
        if self._ll_tokenizer is None:
            message = f"{param!r} is not supported with this model's tokenizer."
            raise RequestError(message, param=param, model_dependent=True)
        if request.sampling.ignore_eos or request.sampling.min_tokens:
            names = request.field_names
            conflict = names.ignore_eos if request.sampling.ignore_eos else names.min_tokens
            raise RequestError(
                f"{conflict!r} cannot be combined with {param!r}, which decides the end.", param=conflict
            )

        inputs_json = _grammar_inputs(request)
        # Tenants share nothing, or one could tell by the delay which grammars another uses.
        key = tenant, reasoning, hashlib.sha256(inputs_json.encode()).digest()
        grammar: str | None = self._cache.get(key)
        if grammar is None:
            job = partial(self._compile, request, param, reasoning)
            grammar = await asyncio.wrap_future(self._threads.submit(job, estimate_cost(inputs_json), caller))
            self._cache[key] = grammar
        return grammar

    def _compile(self, request: GenerationRequest, param: str, reasoning: ReasoningBlock | None) -> str:
        if request.conversation and request.conversation.callable_tools:
            grammar = self._tool_call_grammar(request, request.conversation, reasoning)
        elif request.conversation and self._format is HARMONY:
            grammar = harmony_grammar(self._constraint_grammar(request), {}, reasoning, self._added_tokens)
        else:
            grammar = to_lark(self._constraint_grammar(request), reasoning, self._added_tokens, set())
        _check_size(len(grammar), param)

        assert self._ll_tokenizer
        matcher = new_matcher(self._ll_tokenizer, grammar)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise RequestError(f"{param!r} cannot be enforced: it {explain_error(matcher.get_error())}.", param=param)
        if len(matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
            problem = f"it dictates the completion's first {MAX_FORCED_BYTES} bytes and more"
            raise RequestError(f"{param!r} cannot be enforced: {problem}.", param=param)
        return grammar

    def _constraint_grammar(self, request: GenerationRequest) -> ContentGrammar:
        constraint = request.constraint
        assert constraint and self._ll_tokenizer
        if constraint.regex is not None:
            return pattern_grammar(f"/{regex_to_lark(constraint.regex or '(?:)', '')}/")
        if constraint.choices:
            return pattern_grammar(" | ".join(map(lark_string, constraint.choices)))
        if constraint.grammar is None:
            return ContentGrammar([], _json_expression(request))
        try:
            return client_grammar(constraint.grammar, self._ll_tokenizer)
        except GrammarError as error:
            param = f"{request.field_names.constraint}.grammar"
            raise RequestError(f"{param!r} cannot be enforced: {error}.", param=param) from None

    def _tool_call_grammar(
        self, request: GenerationRequest, conversation: Conversation, reasoning: ReasoningBlock | None
    ) -> str:
        names = request.field_names
        if request.constraint and not wants_json(request):
            message = f"With {names.tools!r}, {names.constraint!r} can only ask for JSON."
            raise RequestError(message, param=names.constraint)

        syntax = self._format.syntax
        xml = XmlGrammar(self._added_tokens, syntax, MAX_GRAMMAR_BYTES) if isinstance(syntax, XmlSyntax) else None
        functions = {}
        size = 0
        for function in conversation.callable_tools:
            functions[function.name] = self._arguments_rule(function, xml, names.tools)
            size += len(functions[function.name])
            _check_size(size, names.tools)  # This saves compiling the rest.

        may_answer = conversation.tool_policy.mode == "auto"
        if self._format is HARMONY:
            content = None
            if may_answer:
                content = self._constraint_grammar(request) if wants_json(request) else FREE_CONTENT
            return harmony_grammar(content, functions, reasoning, self._added_tokens)

        instead_of_calls: str | bool = False
        if may_answer:
            instead_of_calls = _json_expression(request) if wants_json(request) else True
        parallel = conversation.tool_policy.allows_parallel_calls
        calls = self._tool_grammar.write(functions, parallel, instead_of_calls, reasoning)
        if xml:
            calls = replace(calls, rules=[*calls.rules, *xml.rules])
        return to_lark(calls, reasoning, self._added_tokens, self._tool_grammar.tag_tokens)

    def _arguments_rule(self, function: ToolDefinition, xml: XmlGrammar | None, param: str) -> str:
        """The rule for a function's arguments."""
        parameters = function.parameters | ANY_OBJECT
        if parameters.get("properties") == {} and parameters.keys() <= {"type", "properties"}:
            parameters["additionalProperties"] = False  # An empty list of properties means that it takes no arguments.

        syntax = self._format.syntax
        try:
            if xml:
                return xml.arguments(parameters, function.strict)
            writer = None
            if isinstance(syntax, GemmaSyntax):
                writer = GemmaWriter(syntax, self._added_tokens, function.strict)
            return compile_json_schema(parameters, strict=function.strict, writer=writer)
        except SchemaError as error:
            message = f"The parameters of {quoted(function.name)} cannot be enforced: {error}"
            raise RequestError(message, param=param, model_dependent=not isinstance(syntax, JsonSyntax)) from None


def _check_size(size: int, param: str) -> None:
    if size > MAX_GRAMMAR_BYTES:
        raise RequestError(f"{param!r} makes a grammar of more than {MAX_GRAMMAR_BYTES} bytes.", param=param)


def _constraining_field(request: GenerationRequest) -> str | None:
    """The field that calls for a grammar."""
    if request.conversation and request.conversation.callable_tools:
        return request.field_names.tools
    return request.field_names.constraint if request.constraint else None


def _grammar_inputs(request: GenerationRequest) -> str:
    """All of a request that its grammar depends on, as JSON."""
    inputs: list[object] = [request.constraint]
    if request.conversation:
        inputs += [request.conversation.callable_tools, request.conversation.tool_policy]
    return to_json(inputs).decode()


def wants_json(request: GenerationRequest) -> bool:
    return request.constraint is not None and request.constraint.json_schema is not None


def _json_expression(request: GenerationRequest) -> str:
    """Returns the expression for content in JSON."""
    assert request.constraint
    param = request.field_names.constraint
    try:
        return compile_json_schema(request.constraint.json_schema or {}, strict=request.constraint.strict)
    except SchemaError as error:
        raise RequestError(f"{param!r} cannot be enforced: {error}", param=param) from None
