"""A continuation sends the very bytes that the first pod would have, when the engine's steps are the same."""

import random
from dataclasses import replace

import pytest

from chat_families import FAMILIES
from fuzzing import TIMES
from scripted_model import with_template
from specfleet_protocol.endpoints import GENERATION_ENDPOINTS
from specfleet_protocol.errors import RequestError
from specfleet_protocol.resume.checkpoints import (
    Checkpoint,
    Origin,
    Progress,
    ResumeOptions,
    decode_checkpoints,
    encode_checkpoint,
)
from specfleet_runtime.engine.messages import RequestOutput
from specfleet_runtime.sampling.params import Logprob
from specfleet_runtime.server.outputs.collector import OutputCollector
from specfleet_runtime.server.outputs.replay import Replay
from tiny_model import CONFIG

FAMILY = FAMILIES["deepseek-r1"]
ORIGIN = Origin("fingerprint", "digest", created=1)
OPTIONS = ResumeOptions("0" * 32, ORIGIN.created, writes_checkpoints=True)
VOCAB_SIZE = CONFIG["vocab_size"] + len(FAMILY.added)
NAMES = ["weather", "weather_now"]
STOPS = ["a€b", "😀!"]
PIECES = ["a", "€", "😀", " ", "b", "é", "\n"]
MESSAGES = [{"role": "user", "content": "Go"}]
REQUESTS = {
    # The prompt ends inside a character, so the echo's last token waits for its text.
    "/v1/completions": {"prompt": [[70, 71], [70, 158]], "n": 2, "echo": True, "logprobs": 2, "stop": STOPS}
    | {"max_tokens": 20, "stream_options": {"include_usage": True}},
    "/v1/chat/completions": {"messages": MESSAGES, "n": 3, "logprobs": True, "top_logprobs": 2, "stop": STOPS}
    | {"tools": [{"function": {"name": name}} for name in NAMES], "stream_options": {"include_usage": True}},
    "/v1/responses": {"input": "Go", "include": ["message.output_text.logprobs"], "top_logprobs": 2}
    | {"tools": [{"type": "function", "name": name} for name in NAMES]},
    "/v1/messages": {"model": "m", "messages": MESSAGES, "max_tokens": 500, "stop_sequences": STOPS}
    | {"tools": [{"name": name, "input_schema": {"type": "object"}} for name in NAMES]},
}


@pytest.fixture(scope="module")
def scripted(model, tmp_path_factory):
    return with_template(model, tmp_path_factory.mktemp("family") / "model", FAMILY.template, added=FAMILY.added)


async def begin(scripted, path):
    endpoint = GENERATION_ENDPOINTS[path]
    request = replace(endpoint.parse_request(REQUESTS[path] | {"stream": True}), resume=OPTIONS)
    completions = await scripted.input_processor.process(request, b"", 0.0)
    return completions, endpoint.make_encoder(request, "m", scripted.model_tokenizer.token_bytes)


def random_logprobs(rng, count):
    return [Logprob(-rng.random(), ((70, -rng.random()), (71, float("-inf")))) for _ in range(count)]


def write_script(scripted, completion, is_chat, rng):
    """The tokens of one completion, their log-probabilities, and those of its prompt."""
    request = completion.engine_request
    text = "".join(rng.choices(PIECES, k=12))
    if is_chat:
        text = FAMILY.thought + text + rng.choice(["", FAMILY.two_calls])
    tokens = [*scripted.tokens(text), min(request.stop_tokens)][: request.max_tokens]
    return tokens, random_logprobs(rng, len(tokens)), tuple(random_logprobs(rng, len(request.prompt) - 1))


def run_to(completion, script, end):
    """Gives a completion the engine's output up to a position."""
    tokens, logprobs, prompt_logprobs = script
    start = completion.num_output_tokens
    if completion.finish_reason or start >= end:
        return
    finish_reason = None
    if end >= len(tokens):
        finish_reason = "stop" if tokens[-1] in completion.engine_request.stop_tokens else "length"
    output = RequestOutput(0, tuple(tokens[start:end]), finish_reason, tuple(logprobs[start:end]))
    completion.process_output(replace(output, num_cached_tokens=1, prompt_logprobs=prompt_logprobs))


def stream(completions, encoder, scripts, steps):
    """Yields each group's step, events and checkpoint. A step has a position for each completion."""
    for index, ends in steps:
        for completion, script, end in zip(completions, scripts, ends, strict=True):
            run_to(completion, script, end)
        deltas = [completion.pop_delta(choice) for choice, completion in enumerate(completions) if completion.has_delta]
        is_last = all(completion.finish_reason for completion in completions)
        if deltas:
            events = encoder.encode_events(deltas, OutputCollector(completions).usage() if is_last else None)
            yield index, events, encode_checkpoint(Checkpoint(tuple(delta.progress for delta in deltas), ORIGIN))
        if is_last:
            return


@pytest.mark.parametrize("seed", range(4 * TIMES))
@pytest.mark.parametrize("path", REQUESTS)
async def test_the_rest_of_a_stream_has_the_same_bytes_from_every_checkpoint(scripted, path, seed):
    rng = random.Random(seed)
    completions, encoder = await begin(scripted, path)
    scripts = [write_script(scripted, completion, path != "/v1/completions", rng) for completion in completions]
    steps = []
    ends = [0] * len(completions)
    while any(end < len(tokens) for end, (tokens, *_) in zip(ends, scripts, strict=True)):
        ends = [end + rng.choice([0, 1, 1, 2, 5]) for end in ends]
        steps.append((len(steps), ends))
    groups = list(stream(completions, encoder, scripts, steps))
    assert len(groups) > 1

    for cut in range(1, len(groups)):
        checkpoints = decode_checkpoints(b"".join(line + b"\n" for *_, line in groups[:cut]), ORIGIN.fingerprint)
        completions, encoder = await begin(scripted, path)
        await Replay(completions, VOCAB_SIZE, encoder.skip_events).run(checkpoints, goes_first=False)

        unfinished = [completion for completion in completions if not completion.finish_reason]
        assert [each.engine_request.is_sheddable for each in unfinished] == [True] + [False] * (len(unfinished) - 1)
        for completion, (tokens, *_) in zip(completions, scripts, strict=True):
            if completion in unfinished:
                assert completion.engine_request.output_tokens == tuple(tokens[: completion.num_output_tokens])
        assert list(stream(completions, encoder, scripts, steps[groups[cut - 1][0] + 1 :])) == groups[cut:]


@pytest.mark.parametrize("path", REQUESTS)
async def test_made_up_checkpoints_are_taken_or_refused_and_never_fail_the_server(scripted, path):
    rng = random.Random(path)
    texts = [FAMILY.thought, FAMILY.two_calls, *FAMILY.added, *PIECES, *STOPS, "}", '"', "<|end|>"]
    statuses = set()
    for _ in range(40 * TIMES):
        checkpoints = []
        for _ in range(rng.randint(1, 4)):
            tokens = scripted.tokens("".join(rng.choices(texts, k=2)))
            progress = Progress(rng.choice([0, 0, 0, 1, 9]), tuple(tokens[: rng.randint(0, 60)]))
            checkpoints.append(Checkpoint((progress,)))
        completions, encoder = await begin(scripted, path)
        try:
            await Replay(completions, VOCAB_SIZE, encoder.skip_events).run(checkpoints, goes_first=True)
            statuses.add(200)
        except RequestError as error:
            statuses.add(error.status)
    assert statuses == {200, 409}
