"""Finds the value that belongs to a label, in the syntaxes of programs, settings, markup and sentences.

A search for context words, such as "key", finds the labels. Each syntax in `_SYNTAXES` is then tried at a label's
end, and each one that matches gives a candidate value. The caller decides which candidate to redact, if any.

The patterns here are tried at one position each, and every repetition in them is bounded or cannot backtrack. A `+`
after a repetition, as in `{0,64}+`, is what forbids backtracking. The last group that a pattern captures is the value.
"""

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from specfleet_gateway.redaction.entities import CheckBudget
from specfleet_gateway.redaction.labels.meaning import MAX_LABEL_CHARS, LabelMeaning, meaning_of, meaning_of_list_items
from specfleet_protocol.schema_labels import VALUE_KEYWORDS


class ValueForm(Enum):
    """How surely the text is a value. The surer the form, the more ordinary the value may look."""

    LITERAL = auto()  # It is in quotes or between tags.
    ENVIRONMENT = auto()  # It is all that follows `NAME=`, up to the end of the line or of a connection string's field.
    LINE = auto()  # It is the rest of a line after `name:` or `name =`, which may also be a comment or code.
    ARGUMENT = auto()  # It is one word after a flag, or after `NAME=` inside a command.
    SENTENCE = auto()  # It is the rest of a clause such as "my password is ...".
    INLINE = auto()  # It is an unquoted word after a colon, an equals sign or a verb.
    ADJACENT = auto()  # It only stands next to the label.


class Label(NamedTuple):
    start: int
    end: int
    text: str  # It includes the word before, which makes "API key" more than "key".


class LabeledValue(NamedTuple):
    start: int
    value: str
    form: ValueForm


class _ValueSyntax(NamedTuple):
    form: ValueForm
    after_label: re.Pattern[str]
    before_label: re.Pattern[str] | None  # The text before the label must end with a match of this.


def _syntax(form: ValueForm, *, after: str, before: str = "") -> _ValueSyntax:
    before_label = re.compile(rf"(?:{before})\Z") if before else None
    return _ValueSyntax(form, re.compile(after), before_label)


# The ways to write a value.

_CJK = r"\u2e80-\ud7ff"  # Chinese, Japanese and Korean text may touch a value, with no space between them.
_QUOTED = (
    r"[bruL@]?"  # A string may have a prefix, as in b"x".
    r'(?:"([^"\n]{1,16384}+)"'
    r"|'([^'\n]{1,16384}+)'"
    r"|`([^`\n]{1,16384}+)`"
    r"|[「«] ?([^」»\n]{1,256}?) ?[」»])"
)
# A refused value is searched for labels again. With few separators in each value, no text is read many times.
_UP_TO_SEPARATOR = rf"""[^\s"'`<=:>({_CJK}]{{0,16384}}+"""
_FIRST_FOUR_CHARS = rf"""[^\s"'`<>={_CJK}][^\s"'`<{_CJK}]{{3}}"""
_UNQUOTED_WORD = rf"({_FIRST_FOUR_CHARS}{_UP_TO_SEPARATOR}(?:[=:>(]{_UP_TO_SEPARATOR}){{0,8}}+)"
_REST_OF_LINE = (
    r"""([^\s"'`]\S{0,16384}+(?: [^\s#]\S{0,64}+){0,23}+)"""  # It has up to 24 words.
    r"(?=[ \t]++#|[ \t]*+\r?(?:\n|\Z))"  # A comment or the end of the line follows.
)
_REST_OF_CLAUSE = r"((?:[^\W\d_]|-){2,32}+(?: [^\W\d_]{2,32}+){0,23}+)(?=[.,;!?]?(?:\s|\Z))"  # Words of letters.
_ELEMENT_TEXT = r"([^<\n]{1,16384}+)</"

# What may stand between a label and its value.

_LABEL_END = r"""["'`*\])]{0,3}+(?:\[\d{0,4}\]|[?!](?=:))?"""  # As in `headers["key"]` or `pw[]`.
_BLANKS = r"[ \t]{0,256}+"
_ASSIGNMENT = rf"{_BLANKS}(?::=|=>|<-|\|\|=?|\?\?=?|:-|[:=]| or )\*{{0,2}}{_BLANKS}"  # Or a default, as in `?? "x"`.
_COMPARISON = rf"{_BLANKS}[=!]==?{_BLANKS}"  # Only a value in quotes counts after one. Others are variables.
_TYPED_ASSIGNMENT = rf"(?: ?: ?[\w&'?.\[\]<>| ]{{1,40}}?| (?:string|\[\]byte)){_BLANKS}:?= ?"  # As in `: str = `.
# As in `SecretStr(` or `Field(default=`.
_OPTIONAL_CONSTRUCTOR = (
    r"(?:(?:new )?(?:[Ss]ecret\w{0,8}|String(?:::from)?|\[\]byte|Field|Some|Buffer\.from)\((?:default=)?)?"
)
_VALUE_KEY = r"""\b(?i:value|text|val|default)["']?[ \t]?[:=][ \t]?"""  # As in `"value": `.
# As in "the password for the staging database".
_OPTIONAL_OWNER = r"(?: (?:for|of|on|to|at|für|zum|von|de|del|du|pour|para|do|da|voor|для|от)(?: \S{1,40}+){1,4}?)?"
_IS = r"(?: (?i:is|was|to|ist|lautet|war|est|c'est|es|era|é|è|är|er|to jest|это|-|—)|'s)(?: now| still)?:? "
_CJK_IS = r" ?(?:[设改][置成为為]{1,2}|就?是|[为為]|は|[는은]) ?[:、]? ?"
_VERB = rf"(?:{_OPTIONAL_OWNER}{_IS}|{_OPTIONAL_OWNER}: |{_CJK_IS})"

# What may stand before a label.

_LINE_START = r"(?:\A|\n)[ \t-]*(?:(?i:export|set|env|my|the|new|admin|root|wi-?fi|api) )?"
# The label is in the value of another field, as in `"selector": "#password"`.
_OTHER_FIELD = r"""[:=] ?(?:["'][\w #.\[=-]{0,24}["']?)?"""

_SYNTAXES = [
    # const password: string = "x", and "password": "x".
    _syntax(
        ValueForm.LITERAL,
        after=rf"{_LABEL_END}(?:{_TYPED_ASSIGNMENT}|{_COMPARISON}|{_ASSIGNMENT}){_OPTIONAL_CONSTRUCTOR}{_QUOTED}",
    ),
    # Header.Set("X-Api-Key", "x"), and getenv("PASSWORD", "x").
    _syntax(
        ValueForm.LITERAL,
        before=r"""\w\( ?["'][\w #.\[=-]{0,24}["']?""",
        after=rf"""["']?\]?["'], ?{_QUOTED} ?\)""",
    ),
    # setPassword("x"), and getByLabel("Password").fill("x").
    _syntax(
        ValueForm.LITERAL,
        after=rf"""(?:["'\])]{{2,4}}\.(?:fill|type|send_?[kK]eys|setValue|val))?\({_QUOTED}\)""",
    ),
    # <password>x</password>
    _syntax(ValueForm.LITERAL, before=r"<[\w:]*", after=rf">{_ELEMENT_TEXT}"),
    # <key>Password</key><string>x</string>
    _syntax(ValueForm.LITERAL, after=rf":?</(?:key|td|dt|name)>\s{{0,64}}+<(?:string|td|dd|value)>{_ELEMENT_TEXT}"),
    # {"selector": "#password", "timeout": 5, "value": "x"}, and <input type="password" value="x">.
    _syntax(
        ValueForm.LITERAL,
        before=_OTHER_FIELD,
        after=rf"""(?:["'\]][^{{}}<>]{{0,120}}?|\s{{1,64}}+){_VALUE_KEY}{_QUOTED}""",
    ),
    # "password": {"value": "x"}
    _syntax(ValueForm.LITERAL, after=rf"""["']?[,:]?\s{{0,64}}+\{{?["']?{_VALUE_KEY}{_QUOTED}"""),
    # A variable in a pod's `env`, with `value: x` on the next line.
    _syntax(ValueForm.LINE, after=rf"""["']?[,:]?\s{{1,64}}+{_VALUE_KEY}{_REST_OF_LINE}"""),
    # WITH PASSWORD 'x', --password "x", and: the password is "x".
    _syntax(ValueForm.LITERAL, after=rf"(?:{_VERB}| ){_QUOTED}"),
    # export PASSWORD=x
    _syntax(ValueForm.ENVIRONMENT, before=_LINE_START, after=rf"={_REST_OF_LINE}"),
    # Server=db;Password=x;
    _syntax(ValueForm.ENVIRONMENT, before=r"\w; ?", after=r"""=([^\s;"'][^;"'\n]{0,256}+)(?=[;"']|\r?\n|\Z)"""),
    # A line that reads `password: x` or `password = x`.
    _syntax(ValueForm.LINE, before=_LINE_START, after=rf"(?::[ \t]|[ \t]{{1,64}}+=[ \t]){_BLANKS}{_REST_OF_LINE}"),
    # A block of YAML, or a code fence, on the lines after the label.
    _syntax(
        ValueForm.ARGUMENT,
        after=rf"(?:{_VERB}|\**:?\**) ?(?:[|>]-?(?=\r?\n)|\s{{0,8}}+```\w{{0,12}}+)\s{{1,64}}+{_REST_OF_LINE}",
    ),
    # --password x, ${PASSWORD:-x}, and a Dockerfile's ENV PASSWORD x.
    _syntax(ValueForm.ARGUMENT, before=r"(?<!\w)--?|\$\{|\bENV ", after=rf"(?:=|:-| (?!-)){_UNQUOTED_WORD}"),
    # ?token=x, user=me password=x, and --from-literal=password=x.
    _syntax(ValueForm.ARGUMENT, before=r"[;&?]|=[\w.-]{1,40} |--from-literal=", after=rf"={_UNQUOTED_WORD}"),
    # PASSWORD=x, anywhere in a command.
    _syntax(ValueForm.ARGUMENT, after=rf"(?<=[A-Z])={_UNQUOTED_WORD}"),
    # login me password x, in a .netrc file.
    _syntax(ValueForm.ARGUMENT, before=r"\blogin \S{1,40}\s+", after=rf" {_REST_OF_LINE}"),
    # My password is several plain words.
    _syntax(ValueForm.SENTENCE, after=rf"{_VERB}{_REST_OF_CLAUSE}"),
    # password=x, or "the password is x", anywhere in a line.
    _syntax(ValueForm.INLINE, after=rf"{_LABEL_END}(?:{_ASSIGNMENT}|{_VERB}){_UNQUOTED_WORD}"),
    # "Password:", with the value alone on the next line.
    _syntax(
        ValueForm.ADJACENT,
        after=(
            rf"{_LABEL_END}(?:{_VERB}|:\**)[ \t]*+(?:\r?\n){{1,2}}"
            rf"[ \t>]{{0,64}}+`?{_UNQUOTED_WORD}(?=`?[ \t]*+\r?(?:\n|\Z))"
        ),
    ),
    # In a transcript, the next speaker answers "What is your password?".
    _syntax(
        ValueForm.ADJACENT,
        after=rf"[^?\n]{{0,24}}+\?\s{{1,4}}+(?:[\w ]{{1,20}}+: )?(?:[Ii]t's )?{_UNQUOTED_WORD}(?=\r?\n|\Z)",
    ),
    # The next word, as in `password x`, `| password | x |` and `password(x)`.
    _syntax(ValueForm.ADJACENT, after=rf"{_LABEL_END}(?:[ \t]{{1,64}}+(?:\| `?)?|\(|(?<=[{_CJK}])){_UNQUOTED_WORD}"),
]

# In these the value comes first, so they are matched against the text before the label.
_VALUE_FIRST_SYNTAXES = [
    # {"value": "x", "selector": "#password"}
    (re.compile(rf"{_VALUE_KEY}{_QUOTED}[^{{}}<>]{{1,60}}?{_OTHER_FIELD}\Z"), ValueForm.LITERAL),
    # Use x as the password.
    (
        re.compile(r"""(?<!\S)["'`]?([^\s"'`]{6,64}+)["'`]? (?:is|as) (?:my|the|our|your)(?: \w{1,12})? \Z"""),
        ValueForm.ADJACENT,
    ),
]
_VALUE_FIRST_ENDINGS = (" ", '"', "'", "#", "=")  # Those syntaxes are tried only if one of these precedes the label.

# "passwords": ["x", "y"]
_LIST_START = re.compile(rf"{_LABEL_END}{_ASSIGNMENT}\[")
_LIST_ITEM = re.compile(rf"\s{{0,256}}+{_QUOTED}\s{{0,256}}+,?")

# A schema of the labeled property: an object with those directly in it, or a block of YAML.
_SCHEMA_OBJECT = re.compile(rf"{_LABEL_END}{_ASSIGNMENT}\{{((?:[^{{}}]|\{{[^{{}}]{{0,512}}+\}}){{0,1024}}+)")
_SCHEMA_BLOCK = re.compile(r"""["']?:\r?\n(([ ]{1,64}+)[^\n]{0,512}+(?:\n\2[^\n]{0,512}+){0,32}+)""")
_SCHEMA_VALUE_KEY = re.compile(rf"""\b(?:{"|".join(sorted(VALUE_KEYWORDS))})["']?:[ \t]{{0,8}}+\[?""")
# In a list or an object, a word without quotes. The constants of JSON, YAML and Python are no values.
_BARE_WORD = r"""(?!(?i:null|none|true|false)\b)([^\s,\[\]{}"'`]{1,256}+)(?=[,\]}]|[ \t]*+(?:#|\r?\n|\Z))"""
_FLOW_ITEM = re.compile(rf"\s{{0,256}}+(?:null,\s{{0,256}}+)?(?:{_QUOTED}|{_BARE_WORD})\s{{0,256}}+,?")
_SCALAR_OR_BLOCK_ITEM = re.compile(rf"(?:(?<=[: \t])|\r?\n[ ]{{0,64}}+- )(?:{_QUOTED}|{_BARE_WORD})")

_MATCHED_CHARS_PER_CHECK = 1024
_MAX_CONTEXT_CHARS = 160  # This many characters before a label may bear on it.

# The start of the name that a context word is in, with the word before that name if there is one.
_NAME_START = re.compile(r"(?:[A-Za-z][A-Za-z-]{0,15} )?([\w.-]*+)\Z", re.ASCII)
_NAME_END = re.compile(rf"[\w-]{{0,{MAX_LABEL_CHARS}}}+", re.ASCII)


def find_labeled_values(
    context_words: re.Pattern[str], meanings: frozenset[LabelMeaning], text: str, budget: CheckBudget
) -> Iterator[tuple[Label, LabelMeaning, Iterator[LabeledValue]]]:
    """Each label that holds a context word and has one of the meanings, with the ways to read its value."""
    last_label_end = 0
    for context_word in context_words.finditer(text):
        if context_word.start() < last_label_end:
            continue
        budget.spend()
        label = _label_around(text, context_word.start(), context_word.end())
        last_label_end = label.end

        meaning = meaning_of(label.text)
        if meaning in meanings:
            yield label, meaning, _candidate_values(text, label, budget)
            for value in _schema_values(text, label, budget):
                yield label, meaning, iter([value])

        list_start = _LIST_START.match(text, label.end)
        item_meaning = meaning_of_list_items(label.text) if list_start else None
        if list_start and item_meaning in meanings:
            for item in _list_items(text, list_start.end(), budget):
                yield label, item_meaning, iter([item])


def _list_items(text: str, start: int, budget: CheckBudget) -> Iterator[LabeledValue]:
    """The quoted items of the list whose opening bracket ends at `start`."""
    while item := _LIST_ITEM.match(text, start):
        budget.spend(1 + len(item[0]) // _MATCHED_CHARS_PER_CHECK)
        yield _labeled_value(item, ValueForm.LITERAL)
        start = item.end()


def _schema_values(text: str, label: Label, budget: CheckBudget) -> Iterator[LabeledValue]:
    """The default, constant, choices and examples of a schema that follows the label."""
    schema = _SCHEMA_OBJECT.match(text, label.end) or _indented_block(text, label)
    if schema is None:
        return
    budget.spend(len(schema[0]) // _MATCHED_CHARS_PER_CHECK)
    for key in _SCHEMA_VALUE_KEY.finditer(text, *schema.span(1)):
        budget.spend()
        start = key.end()
        syntax = _FLOW_ITEM if key[0].endswith("[") else _SCALAR_OR_BLOCK_ITEM
        while value := syntax.match(text, start):
            budget.spend(1 + len(value[0]) // _MATCHED_CHARS_PER_CHECK)
            yield _labeled_value(value, ValueForm.LITERAL)
            start = value.end()


def _indented_block(text: str, label: Label) -> re.Match[str] | None:
    """The lines after a key of YAML, if they are indented further than it is."""
    block = _SCHEMA_BLOCK.match(text, label.end)
    if block is None:
        return None
    is_nested = "\n" in text[max(label.start - len(block[2]), 0) : label.start] or label.start < len(block[2])
    return block if is_nested else None


def _label_around(text: str, start: int, end: int) -> Label:
    """Widens a word such as "key" to the whole of the name that it is part of."""
    name_end = _NAME_END.match(text, end) if text[end - 1].isascii() else None
    if name_end:
        end = name_end.end()

    name_start = _NAME_START.search(text, max(start - MAX_LABEL_CHARS, 0), start)
    assert name_start, "the pattern matches the empty text"
    name_prefix = name_start[1].lstrip("-.")  # A flag's dashes are not part of its name.
    return Label(start=start - len(name_prefix), end=end, text=text[name_start.start() : end])


def _candidate_values(text: str, label: Label, budget: CheckBudget) -> Iterator[LabeledValue]:
    """Each way to read a value for the label, the surest first."""
    context_start = max(label.start - _MAX_CONTEXT_CHARS, 0)
    before = text[context_start : label.start]

    for form, after_label, before_label in _SYNTAXES:
        match = after_label.match(text, label.end)
        if match and (before_label is None or before_label.search(before)):
            budget.spend(len(match[0]) // _MATCHED_CHARS_PER_CHECK)
            yield _labeled_value(match, form)

    if before.endswith(_VALUE_FIRST_ENDINGS):
        for pattern, form in _VALUE_FIRST_SYNTAXES:
            match = pattern.search(before)
            if match:
                yield _labeled_value(match, form, offset=context_start)


def _labeled_value(match: re.Match[str], form: ValueForm, offset: int = 0) -> LabeledValue:
    """`offset` is where the string that was matched starts in the whole text."""
    group = match.lastindex or 0
    return LabeledValue(start=offset + match.start(group), value=match[group], form=form)
