"""Reads a golden set: prompts, each with what is expected of its output.

A mistake in a set must not turn into a check that always passes. So a field that looks like a misspelt or ambiguous
expectation is refused, and only fields that are clearly something else are ignored, with a warning.
"""

import difflib
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from specfleet_checks import dataset_formats
from specfleet_checks.client import Messages
from specfleet_checks.dataset_formats.batch import is_completion_request
from specfleet_checks.dataset_formats.records import BadRecord, Record
from specfleet_checks.files import BadPrompts, csv_records, field_name, json_records, read_text
from specfleet_checks.golden import scorers
from specfleet_checks.golden.scorers import BadExpectation, Scorer
from specfleet_checks.workload import Omissions, Prompt, prompt_of

STARTER = Path(__file__).with_name("starter.jsonl")

_SCORER_FIELDS = ("exact", "contains", "pattern", "number", "json_schema", "similarity")
_EXPECTATION_FIELDS = (*_SCORER_FIELDS, "within")
_FIELDS = (*_EXPECTATION_FIELDS, "id", "category", "prompt", "turns", "messages", "system", "max_tokens", "options")
_RESERVED_OPTIONS = {"model", "prompt", "messages", "stream", "stream_options", "n"}

_KEY_COLUMNS = {"prompt", "messages"}
_NUMERIC_COLUMNS = {"number", "within", "similarity", "max_tokens"}
_JSON_COLUMNS = {"json_schema", "messages", "options"}
_TEXT_OR_LIST_COLUMNS = {"exact", "contains", "pattern", "turns"}

# A field with one of these words says that something is expected, but not how to score it.
_AMBIGUOUS_FIELD = re.compile(
    r"expect|answer|ideal|reference|target|output|response|regex|schema|equals|assert|tolerance"
)
_NEGATION = re.compile(r"(?:^|_)(?:not?|never|without|excludes?|forbidden|doesnt)(?:_|$)|^not")
_MATCHING_WORD = re.compile(r"contain|exact|pattern|match|includ")

_QUOTES = "\"'\u201c\u201d\u201e\u2018\u2019"
# The lookahead lets a pattern start with a character class of quotation marks, such as ["'].
_QUOTED_LIST = re.compile(rf"(?!\[[{_QUOTES}`]+\])\[\s*[{_QUOTES}].*\]", re.DOTALL)
_UNQUOTED_LIST = re.compile(r"\[\w[\w .']*(?:[,;](?: \w|\w\w)[\w .']*)+\]")  # Such as [red, green].


@dataclass(frozen=True)
class GoldenCase:
    id: str
    location: str  # The file and the line, for error messages.
    category: str
    content: str | Messages
    options: dict[str, Any]  # These go into the request's body.
    scorers: list[Scorer]
    similarity: float | None  # The least similarity to the baseline's output, if the case sets its own.
    expected: dict[str, Any]  # The expectations as they were written, for reports.
    is_completion: bool  # The file says that this text must not go through a chat template.


def read(path: Path, warn: Callable[[str], object] = print) -> list[GoldenCase]:
    text = read_text(path)
    is_csv = bool(text.strip()) and not re.match(r"[\s\ufeff]*[{\[]", text)
    records = csv_records(text, path, _KEY_COLUMNS, _NUMERIC_COLUMNS) if is_csv else json_records(text, path)

    case_by_id: dict[str, GoldenCase] = {}
    omissions = Omissions()
    for location, record in records:
        try:
            fields = _named_fields(record)
            if is_csv:
                fields = _parse_cells(fields)
            case = _parse_case(fields, location, f"case-{len(case_by_id) + 1}", omissions)
        except (BadExpectation, BadRecord) as error:
            raise BadPrompts(f"{location}: {error}.") from None
        if case is None:
            continue

        if case.id in case_by_id:
            raise BadPrompts(f'{location}: the id "{case.id}" is taken by {case_by_id[case.id].location}.')
        case_by_id[case.id] = case

    omissions.report(path, warn)
    if not case_by_id:
        raise BadPrompts(f"{path} holds no prompts.")
    return list(case_by_id.values())


def _parse_case(record: Record, location: str, default_id: str, omissions: Omissions) -> GoldenCase | None:
    """Returns None for a conversation with no question in it."""
    fields = dataset_formats.convert(record)
    for name in fields:
        if name not in _FIELDS and name not in omissions.fields:
            _check_ignorable(name)
            omissions.fields.add(name)

    if dataset_formats.lacks_question(record, fields):
        if fields.keys() & _EXPECTATION_FIELDS:
            raise BadExpectation("the conversation has an expectation, but no user's turn")
        omissions.num_without_question += 1
        return None

    has_prompt = bool(str(fields.get("prompt", "")).strip())
    if not (has_prompt or "messages" in fields or "turns" in fields):
        raise BadExpectation('"prompt" is missing or empty')
    prompt = replace(prompt_of(fields, omissions), is_completion=is_completion_request(record), location=location)
    return _build_case(fields, prompt, default_id)


def _named_fields(record: Any) -> Record:
    if not isinstance(record, dict):
        raise BadExpectation('expected an object with "prompt" or "messages"')
    return {field_name(name): value for name, value in record.items() if value is not None}


def _check_ignorable(name: str) -> None:
    """Refuses an unknown field that was probably meant as an expectation."""
    if _NEGATION.search(name) and _MATCHING_WORD.search(name):
        raise BadExpectation(f'there is no field "{name}". To forbid a text, use a "pattern" such as (?si)^(?!.*text)')
    similar_names = difflib.get_close_matches(name, _FIELDS, n=1, cutoff=0.8)
    if similar_names:
        raise BadExpectation(f'there is no field "{name}". Write "{similar_names[0]}"')
    if _AMBIGUOUS_FIELD.search(name):
        raise BadExpectation(f'"{name}" does not say how to score. Name it {", ".join(_SCORER_FIELDS)} or within')


def _parse_cells(cells: Record) -> Record:
    """In a CSV file, a cell holds an object or a list as JSON."""
    fields = dict(cells)
    for name in cells.keys() & _JSON_COLUMNS:
        try:
            fields[name] = json.loads(cells[name])
        except (ValueError, RecursionError):
            raise BadExpectation(f'"{name}" is not JSON') from None
    for name in cells.keys() & _TEXT_OR_LIST_COLUMNS:
        fields[name] = _parse_text_or_list(name, cells[name])
    return fields


def _parse_text_or_list(name: str, cell: str) -> str | list[Any]:
    """A cell that was meant as a list must never be taken as one text: as a pattern it would match any output."""
    advice = f'"{name}" looks like a list, but is not JSON. Write it as ["one", "two"], and double each backslash'
    if name == "pattern" and _UNQUOTED_LIST.fullmatch(cell):
        raise BadExpectation(advice)
    if not _QUOTED_LIST.fullmatch(cell):
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        raise BadExpectation(advice) from None


def _build_case(fields: Record, prompt: Prompt, default_id: str) -> GoldenCase:
    similarity = _number_field(fields, "similarity", minimum=0, maximum=1) if "similarity" in fields else None
    given_id = " ".join(str(fields.get("id", "")).split())
    return GoldenCase(
        id=given_id or default_id,
        location=prompt.location,
        category=prompt.category,
        content=prompt.content,
        options=_request_options(fields),
        scorers=_build_scorers(fields),
        similarity=similarity,
        expected={name: fields[name] for name in _EXPECTATION_FIELDS if name in fields},
        is_completion=prompt.is_completion,
    )


def _request_options(fields: Record) -> dict[str, Any]:
    options = fields.get("options", {})
    if not isinstance(options, dict) or options.keys() & _RESERVED_OPTIONS:
        reserved = ", ".join(sorted(_RESERVED_OPTIONS))
        raise BadExpectation(f'"options" must be an object, without {reserved}. A batch\'s "n" must be 1')
    if "max_tokens" in fields:
        return options | {"max_tokens": int(_number_field(fields, "max_tokens", minimum=1))}
    return options


def _build_scorers(fields: Record) -> list[Scorer]:
    built = []
    if "exact" in fields:
        built.append(scorers.exact(_texts_field(fields, "exact")))
    if "contains" in fields:
        built.append(scorers.contains(_texts_field(fields, "contains")))
    if "pattern" in fields:
        built.extend(scorers.pattern(source) for source in _texts_field(fields, "pattern"))

    if "number" in fields:
        expected = _number_field(fields, "number")
        within = _number_field(fields, "within", minimum=0) if "within" in fields else 0
        built.append(scorers.number(expected, within))
    elif "within" in fields:
        raise BadExpectation('"within" needs "number"')

    if "json_schema" in fields:
        if not isinstance(fields["json_schema"], dict):
            raise BadExpectation('"json_schema" must be an object')
        built.append(scorers.json_schema(fields["json_schema"]))
    return built


def _texts_field(fields: Record, name: str) -> list[str]:
    values = fields[name] if isinstance(fields[name], list) else [fields[name]]
    # Parsing has lost how a float was written: 3.50 has become 3.5.
    if any(isinstance(value, float) for value in values):
        raise BadExpectation(f'"{name}" compares texts. Put its number in quotes, or use "number"')
    if not values or not all(type(value) in (str, int) and str(value).strip() for value in values):
        raise BadExpectation(f'"{name}" must be a text or a list of texts, and not empty')
    return [str(value) for value in values]


def _number_field(fields: Record, name: str, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    try:
        value = float(str(fields[name]))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise BadExpectation(f'"{name}" is not a number. Write it like 1234.5, with no unit')
    if not minimum <= value <= maximum:
        allowed = f"at least {minimum}" if maximum == math.inf else f"{minimum} to {maximum}"
        raise BadExpectation(f'"{name}" must be {allowed}')
    return value
