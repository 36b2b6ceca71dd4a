import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from specfleet_runtime.engine.messages import Output, Submit
from specfleet_runtime.sampling import Sampling
from specfleet_runtime.server.generation import Generation
from specfleet_runtime.server.text import Detokenizer, StopStrings

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
CORPUS = "the cat sat on the mat; 猫がマットに座った 🐈🐈 naïve café"


def byte_level():
    """As in Llama 3 and SmolLM2: merges may end in the middle of a character."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=290, initial_alphabet=alphabet, special_tokens=["</s>"], show_progress=False
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    return tokenizer


def sentence_piece():
    """As in Llama 2: a space belongs to the next token, is dropped at the start, and rare characters are bytes."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abct", "▁c", "at"]
    tokenizer = Tokenizer(
        models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "c"), ("a", "t")], byte_fallback=True)
    )
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


BYTES, PIECES = byte_level(), sentence_piece()


def pieces_of(tokenizer, tokens, prompt=()):
    detokenizer = Detokenizer(tokenizer, prompt)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["byte-level", "sentence-piece"])
@seeded
@given(st.lists(st.sampled_from([*CORPUS, "</s>", "猫" * 20]), max_size=60), st.integers(0, 60))
def test_an_answer_continues_its_prompt_exactly(tokenizer, parts, cut):
    tokens = tokenizer.encode("".join(parts)).ids
    prompt = tokenizer.encode("".join(parts[:cut])).ids
    if tokens[: len(prompt)] != prompt:
        prompt = []
    pieces = pieces_of(tokenizer, tokens[len(prompt) :], prompt)
    assert tokenizer.decode(prompt) + "".join(pieces) == tokenizer.decode(tokens)


@seeded
@given(st.lists(st.tuples(st.integers(0, 300), st.sampled_from([1, 1, 1, 2, 40])), max_size=30))
def test_any_tokens_at_all_give_the_text_that_they_give_together(runs):
    tokens = [token for token, times in runs for _ in range(times)]
    assert "".join(pieces_of(BYTES, tokens)) == BYTES.decode(tokens)


def test_endless_broken_bytes_still_stream():
    [lead, *_] = BYTES.encode("ж").ids
    assert len(pieces_of(BYTES, [lead] * 1000)[-1]) < 30


@seeded
@given(st.lists(st.text("abc", max_size=4), max_size=10), st.lists(st.text("abc", min_size=1, max_size=5), max_size=3))
def test_text_is_cut_at_the_first_stop_string_to_be_completed(pieces, stops):
    text = expected = "".join(pieces)
    for end in range(len(text), 0, -1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(lengths)]
    cutter, shown = StopStrings(stops), ""
    for piece in pieces:
        if not cutter.stopped:
            shown += cutter.push(piece)
    assert shown + cutter.flush() == expected


async def answer(tokens, run, stop=(), stop_tokens=()):
    submit = Submit(0, (1,), len(tokens), Sampling(), frozenset(stop_tokens))
    generation = Generation(submit, Detokenizer(BYTES), StopStrings(stop), 0.0)
    for start in range(0, len(tokens), run):
        if not generation.finish:
            generation.take(
                Output(0, tuple(tokens[start : start + run]), "length" if start + run >= len(tokens) else None)
            )
    return await generation.whole()


@pytest.mark.parametrize("run", [1, 2, 4, 6, 100])
async def test_a_stop_string_inside_an_accepted_run_gives_the_same_text_and_usage(run):
    tokens = BYTES.encode("the cat sat on the mat").ids
    needed = next(n for n in range(len(tokens)) if "t sa" in BYTES.decode(tokens[:n]))
    assert not BYTES.decode(tokens[:needed]).endswith("t sa"), "the stop string should end mid-token"
    result = await answer(tokens, run, stop=["t sa"])
    assert (result.text, result.finish, result.completion_tokens) == ("the ca", "stop", needed)


async def test_the_start_of_a_stop_string_is_released_when_the_answer_ends():
    result = await answer(BYTES.encode("the cat").ids, 1, stop=["catalogue"])
    assert (result.text, result.finish) == ("the cat", "length")
