"""The server's own input and output processing, with tokens from a script in place of the engine's."""

import shutil
from dataclasses import dataclass, field

import numpy as np
from transformers import PreTrainedTokenizerFast

from api_requests import chat_request
from specfleet_api.stats import EngineInfo
from specfleet_runtime.engine.messages import RequestOutput
from specfleet_runtime.sampling.grammar_compiler import new_matcher
from specfleet_runtime.sampling.params import Logprob
from specfleet_runtime.server.inputs.chat_template import ChatTemplate
from specfleet_runtime.server.inputs.input_processor import InputProcessor
from specfleet_runtime.server.inputs.tokenizer import ModelTokenizer

INFO = EngineInfo("cpu", "bf16", "fp8", kv_tokens=65536, max_context=65536, vocab_size=200_000, commits={})
TOKEN_BREAK = "\0"  # In a script, it cuts a tag in two, so that it is spelt out in ordinary tokens


@dataclass
class ParsedCompletion:
    """What a client has after the last delta. Calls are pairs of a name and arguments."""

    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)
    finish_reason: str = field(default="", compare=False)
    deltas: list = field(default_factory=list, compare=False, repr=False)


def with_template(model, folder, source, special=(), added=()):
    """A copy of a model's tokenizer, with another chat template and more tokens."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.add_tokens(list(added))
    tokenizer.chat_template = source
    tokenizer.save_pretrained(folder)
    return ScriptedModel(folder)


class ScriptedModel:
    def __init__(self, folder):
        self.model_tokenizer = ModelTokenizer("scripted", folder)
        self.template = ChatTemplate(self.model_tokenizer.hf_tokenizer)
        self.input_processor = InputProcessor(self.model_tokenizer, self.template, INFO)

    def tokens(self, text):
        encode = self.model_tokenizer.backend.encode
        return [token for part in text.split(TOKEN_BREAK) for token in encode(part, add_special_tokens=False).ids]

    async def begin(self, **options):
        request = chat_request(**{"messages": [{"role": "user", "content": "Go"}]} | options)
        [completion] = await self.input_processor.process(request, b"", 0.0)
        grammar = completion.engine_request.sampling.grammar
        return completion, grammar and new_matcher(self.model_tokenizer.ll_tokenizer, grammar)

    async def emit(self, text, cut_off=False, **options):
        """What a client gets, or None if the grammar would not let the model write this."""
        completion, matcher = await self.begin(**options)
        tokens = self.tokens(text)
        if matcher:
            for token in tokens:
                if not matcher.compute_logit_bias()[token] or not matcher.consume_token(token):
                    return None
            if not cut_off and not matcher.is_accepting():
                return None
        return parse_tokens(completion, tokens, cut_off)

    async def emit_random(self, random, favoured, **options):
        """Writes at random within the grammar, with a liking for the tokens of some texts, until it may end."""
        completion, matcher = await self.begin(**options)
        tokens = []
        planned = []
        while not matcher.is_accepting():
            mask = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
            assert not matcher.is_error(), matcher.get_error()
            if not planned or not mask[planned[0]]:
                fitting = [plan for plan in map(self.tokens, favoured) if mask[plan[0]]]
                planned = random.choice([*fitting, [random.choice(np.flatnonzero(mask).tolist())]])
            tokens.append(planned.pop(0))
            assert matcher.consume_token(tokens[-1])
        return parse_tokens(completion, tokens)


def parse_tokens(completion, tokens, cut_off=False):
    result = ParsedCompletion()
    if not cut_off:
        tokens = [*tokens, min(completion.engine_request.stop_tokens)]
    for count, token in enumerate(tokens, 1):
        finish_reason = None if count < len(tokens) else "length" if cut_off else "stop"
        completion.process_output(RequestOutput(0, (token,), finish_reason, (Logprob(-1.0, ()),)))
        if not completion.has_delta:
            continue
        delta = completion.pop_delta(0)
        result.deltas.append(delta)
        result.reasoning += delta.reasoning
        result.content += delta.text
        for piece in delta.tool_calls:
            if piece.name:
                result.calls.append((piece.name, ""))
            name, arguments = result.calls[piece.index]
            result.calls[piece.index] = (name, arguments + piece.arguments)
        if delta.finish_reason:
            result.finish_reason = delta.finish_reason
            break
    return result
