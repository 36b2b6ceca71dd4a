"""A client's own grammar allows its language and no other text, or is refused with the cause."""

import pytest

from scripted_model import ScriptedModel
from specfleet_protocol.errors import RequestError

ARITHMETIC = r"""
# Sums | of numbers
root ::= sum "\n"
sum  ::= term ("+" term)*   # a "comment
term ::= [0-9]+             # first |
       | "(" sum ")"
"""
LARK = """
%import common.INT
?start: item ("," item)*
item: INT | "[" start "]"  // nested
"""


@pytest.fixture(scope="module")
def scripted(model):
    return ScriptedModel(model)


@pytest.mark.parametrize(
    ("grammar", "matching", "others"),
    [
        (ARITHMETIC, ["1\n", "(1+(22))+3\n"], ["1", "(1\n", "1+\n", "x\n"]),
        (LARK, ["1", "[1,[2]],3"], ["", "[1", "1,"]),
        ('root ::= digits last\ndigits ::= [0-9]+\nlast ::= [0-9] "x"', ["12x", "1234x"], ["1x"]),
        ('root ::= "#" [#|.] "." . "|"', ["#..\n|", "#|.é|"], ["#.x.|"]),
        (r'root ::= "\u00e9\u0022\\u0041" [\u0000-\u001f\U0001F600]', ['é"\\u0041\t', 'é"\\u0041😀'], ['é"A\t']),
        ('root ::= start Start\nstart ::= "a"{2,3}\nStart ::= "b"?', ["aa", "aaab"], ["ab", "aaaa"]),
        ('root ::= ([0-9]+)? ("a"{2})* "b"', ["b", "12aab", "aaaab"], ["ab", "1aaab"]),
        ('start: "x=" value\nvalue: %json {"type": "boolean"}', ["x=true"], ["x=1"]),
    ],
)
async def test_a_grammar_allows_just_its_language(scripted, grammar, matching, others):
    options = {"structured_outputs": {"grammar": grammar}}
    for text in matching:
        assert (await scripted.emit(text, **options)).content == text
    for text in others:
        assert await scripted.emit(text, **options) is None, text


@pytest.mark.parametrize(
    ("grammar", "says"),
    [
        ("root ::= missing", "the rule 'missing'"),
        ('other ::= "a"', "no rule named 'root'"),
        ('root ::= "a', "not valid GBNF: Unexpected end of input"),
        ('root ::= "a\\', "Invalid escape"),
        (r'root ::= "\ud83d"', "surrogate"),
        ("root ::= " + "(" * 5000 + '"a"' + ")" * 5000, "nested too deeply"),
        ("root ::= " + '"a"* ' * 1025, "more than 1024 repetitions"),
        ('root ::= "a"{²}', "not a usable number"),
        ("root ::= root", "matches nothing"),
        ('start: "a"\nother: missing\nstart: other', "duplicate rule"),
        ("start: missing", 'unknown name: "missing"'),
        ("start: /[a/", "unclosed character class"),
        ('start: "a"\n}\nother: %lark { start: "b"', "2(1)"),
        ('start: text\ntext[stop="x"]: /.*/', "'stop' or 'max_tokens'"),
        ("start: text\ntext[max_tokens=3]: /.*/", "'stop' or 'max_tokens'"),
        ('{"grammars": [{"lark_grammar": "start: /a/"}]}', "it is JSON"),
    ],
    ids=lambda value: value[:24],
)
async def test_a_bad_grammar_is_refused_with_its_cause(scripted, grammar, says):
    with pytest.raises(RequestError) as refusal:
        await scripted.begin(structured_outputs={"grammar": grammar})
    assert says in refusal.value.message and len(refusal.value.message) < 300
    assert refusal.value.param == "structured_outputs.grammar"
