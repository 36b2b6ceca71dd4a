"""What is asked. The prose is Python's language reference, which every Python has and nothing here was tuned to."""

from collections.abc import Iterator
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

Fields = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = " ".join(topics[name] for name in ("execmodel", "objects", "naming", "compound", "types")).split()


@dataclass(frozen=True)
class Size:
    name: str
    words: int  # of prose
    tokens: int  # for each answer
    answers: int
    options: int  # stop strings, alternatives, tools
    entries: int  # properties, choices, biased tokens


SIZES = SMALL, LARGE = Size("small", 20, 8, 2, 1, 3), Size("large", 300, 16, 8, 16, 200)


def prose(words: int, start: int = 0) -> str:
    return " ".join(WORDS[start : start + words])


def names(count: int) -> list[str]:
    return list(dict.fromkeys(word for word in WORDS if word.isascii() and word.isalpha() and len(word) > 4))[:count]


def schema(properties: int) -> Fields:
    kinds = ({"type": "string"}, {"type": "integer"}, {"type": "array", "items": {"enum": ["low", "high"]}})
    fields = {name: kinds[index % len(kinds)] for index, name in enumerate(names(properties))}
    return {"type": "object", "properties": fields, "required": list(fields)}


def chat(text: str, **fields: Any) -> Fields:
    return {"messages": [{"role": "user", "content": text}], **fields}


def letter(size: Size, start: int) -> str:
    """Prose with four values to redact in every 50 words. Names are remembered, so each `start` gives other prose."""
    return " ".join(
        f"{prose(min(size.words, 50), start + at)} Ask Ingrid Castellanos at desk{at}@example.net or "
        f"+44 20 7946 0{at:03}, with password=tr0ub4dor{at}."
        for at in range(0, size.words, 50)
    )


def features(size: Size) -> Iterator[tuple[str, Fields]]:
    text = prose(size.words)
    whole = {"ignore_eos": True}  # a grammar decides its own end
    yield "Completion", {"prompt": text, **whole}
    yield "Chat", chat(text, **whole)
    yield "Chat, streamed", chat(text, stream=True, stream_options={"include_usage": True}, **whole)
    yield "First token (warm: the prefix cache)", chat(text, max_tokens=1)
    yield "`n`", chat(text, n=size.answers, temperature=1, **whole)
    share = size.words // size.answers
    yield "Several prompts", {"prompt": [prose(share, share * index) for index in range(size.answers)], **whole}
    yield "`top_p`, `top_k`, `min_p`", chat(text, temperature=1, top_p=0.9, top_k=50, min_p=0.01, **whole)
    biases = dict.fromkeys(range(1000, 1000 + size.entries), 1)
    yield "Penalties, `logit_bias`", chat(text, repetition_penalty=1.1, presence_penalty=1, logit_bias=biases, **whole)
    yield "`logprobs`", {"prompt": text, "logprobs": size.options, **whole}
    yield "`echo` with `logprobs`", {"prompt": text, "echo": True, "logprobs": size.options, "max_tokens": 0}
    yield "Stop strings", chat(text, stop=[f" {name} at last" for name in names(size.options)], **whole)
    yield "JSON schema", chat(text, structured_outputs={"json": schema(size.entries)})
    yield "JSON object", chat(text, structured_outputs={"json_object": True})
    pattern = "".join(f"{name}: [a-z ]{{2,30}}, \\d+\n" for name in names(size.options))
    yield "Regex", chat(text, structured_outputs={"regex": pattern})
    yield "Choice", chat(text, structured_outputs={"choice": [prose(6, 6 * index) for index in range(size.entries)]})
    functions = [{"name": name, "parameters": schema(1), "strict": True} for name in names(size.options)]
    tools = [{"type": "function", "function": function} for function in functions]
    yield "Tools", chat(prose(SMALL.words), tools=tools, tool_choice="required")
