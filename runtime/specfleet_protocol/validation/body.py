"""The base class of every object in a request, and the errors that name a bad field.

A validator's `ValueError` continues a sentence that begins with the field's name, as in "must be an object".
"""

import difflib
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache, reduce
from operator import or_
from typing import Any, ClassVar, Self, get_args

from pydantic import BaseModel, ConfigDict, PlainValidator, ValidationError, ValidationInfo, model_validator
from pydantic_core import to_json

from specfleet_protocol.errors import RequestError, quoted

MAX_NAME_LENGTH = 100  # A client's field name is cut to this length before it is compared or reported.
MAX_UNKNOWN_NAMES = 256  # Each is compared with every option, which takes up to a millisecond.
MIN_SIMILARITY = 0.8  # A name this much like an option's is a misspelling. One wrong letter in five is.
# Clients and proxies send these. They cannot change the answer, and would otherwise be taken for misspellings.
HARMLESS_NAMES = {
    *("background_tasks", "context", "mode", "models", "speed", "team", "truncation"),
    *("reasoning_format", "reasoning_text"),
}


class InvalidField(ValueError):
    """A validator of a whole object raises this to blame one of its fields."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(problem)
        self.name = name


class Body(BaseModel):
    """A JSON object in which null means absent.

    Clients add fields of their own at any depth, so an unknown field is ignored. But an option that we cannot honour is
    refused, and so is a name that looks like a misspelt option.
    """

    # It is not strict, since vLLM is not: its clients may send 16.0 or "16" for 16.
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    # Options that other servers have and that we cannot honour. Each lists the values at which it asks for nothing,
    # which are accepted.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}
    # What to do instead, for some of those options. It continues a sentence.
    advice: ClassVar[dict[str, str]] = {}

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields, context=set())  # The set gathers the unknown names, with their classes.
        except ValidationError as error:
            raise _to_request_error(error) from None

    @classmethod
    def as_unsupported(cls, *harmless: str) -> dict[str, tuple[object, ...]]:
        """This body's options, for the `unsupported` of another API's body, whose own fields win over them."""
        options = dict(cls.unsupported)
        for name, field in cls.model_fields.items():
            default = field.get_default(call_default_factory=True)
            options[name] = (default,) if isinstance(default, int | str | list | dict) else ()
        return {name: neutral_values for name, neutral_values in options.items() if name not in harmless}

    @model_validator(mode="before")
    @classmethod
    def _keep_known_fields(cls, fields: Any, info: ValidationInfo) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be an object")
        known = _field_names(cls)
        for name, value in fields.items():
            if name in known or value is None:
                continue
            if name in cls.unsupported:
                cls._check_asks_for_nothing(name, value)
            elif name not in HARMLESS_NAMES:
                cls._check_not_misspelt(name, set() if info.context is None else info.context)
        return {name: value for name, value in fields.items() if value is not None and name in known}

    @classmethod
    def _check_asks_for_nothing(cls, name: str, value: Any) -> None:
        neutral_values = cls.unsupported[name]
        if value in neutral_values:
            return
        hint = f"; leave it out or send {to_json(neutral_values[0]).decode()}" if neutral_values else ""
        if name in cls.advice:
            hint = f": {cls.advice[name]}"
        raise InvalidField(name, f"is not supported{hint}")

    @classmethod
    def _check_not_misspelt(cls, name: str, checked_names: set[tuple[type, str]]) -> None:
        if (cls, name) in checked_names:
            return
        checked_names.add((cls, name))
        if len(checked_names) > MAX_UNKNOWN_NAMES:
            raise InvalidField(name, f"is not a known field, and a request may have {MAX_UNKNOWN_NAMES} such names")

        intended = _intended_option(cls, name[:MAX_NAME_LENGTH])
        if intended:
            raise InvalidField(name, f"is not a known field; did you mean {intended!r}?")


def by_type(*classes: type[Body], reasons: Mapping[str, str] | None = None) -> PlainValidator:
    """Validates an object as the class whose field `type` allows its type. Without a type, it is the first class.

    `reasons` says why some other types are not supported. Unlike pydantic's unions, this keeps an error's path as the
    client wrote it.
    """
    class_by_type = classes_by_type(*classes)

    def validate(fields: Any, info: ValidationInfo) -> Body:
        type_name = fields.get("type") if isinstance(fields, dict) else None
        if not isinstance(type_name, str):
            return classes[0].model_validate(fields, context=info.context)
        if type_name not in class_by_type:
            reason = (reasons or {}).get(type_name, f"use one of {', '.join(class_by_type)}")
            raise ValueError(f"has the type {quoted(type_name)}, which is not supported: {reason}")
        return class_by_type[type_name].model_validate(fields, context=info.context)

    return PlainValidator(validate, json_schema_input_type=reduce(or_, classes))


def classes_by_type(*classes: type[Body]) -> dict[str, type[Body]]:
    return {name: cls for cls in classes for name in get_args(cls.model_fields["type"].annotation)}


@cache
def _field_names(body_type: type[Body]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in body_type.model_fields.items())


@lru_cache(maxsize=4096)  # A client sends the same unknown names in every request.
def _intended_option(body_type: type[Body], name: str) -> str | None:
    options = [*body_type.unsupported, *_field_names(body_type)]
    if name.endswith(("_id", "_ids")):  # A client's `model_id` or `message_id` is its own, and means no option.
        options = [option for option in options if option.endswith(("_id", "_ids"))]
    return intended_name(name, options, MIN_SIMILARITY)


def intended_name(name: str, known_names: Iterable[str], min_similarity: float) -> str | None:
    """The known name that was misspelt. Case and separators count for nothing, so `topP` is taken for `top_p`."""
    options = {_bare(option): option for option in known_names}
    similar = difflib.get_close_matches(_bare(name), options, n=1, cutoff=min_similarity)
    similar += [option for option in options if sorted(option) == sorted(_bare(name))]  # Letters were swapped.
    return options[similar[0]] if similar else None


def _bare(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def _to_request_error(error: ValidationError) -> RequestError:
    """Reports the first fault only."""
    fault = error.errors(include_url=False, include_input=False)[0]
    cause = fault.get("ctx", {}).get("error")
    location = list(fault["loc"])
    if isinstance(cause, InvalidField):
        location.append(cause.name)
    param = _format_location(location)

    if fault["type"] == "missing":
        problem = "is required"
    elif cause:
        problem = str(cause)
    else:
        problem = f"is invalid: {fault['msg'][0].lower()}{fault['msg'][1:]}"
    full_stop = "" if problem.endswith("?") else "."
    return RequestError(f"{quoted(param)} {problem}{full_stop}", param=param[:MAX_NAME_LENGTH])


def _format_location(location: list[str | int]) -> str:
    """Writes a path such as `messages[0].content`."""
    path = ""
    for step in location:
        if isinstance(step, int):
            path += f"[{step}]"
        elif step != "[key]":  # pydantic adds this step for a fault in a dictionary's key.
            path += f".{step}"
    return path.removeprefix(".")
