"""What every object in a request has in common: how it is read, and how a fault in it is explained."""

import codecs
import difflib
from functools import cache
from typing import Any, ClassVar, Self

import pydantic_core
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from specfleet_protocol.errors import RequestError, quoted


def json_object(text: str | bytes) -> dict[str, Any]:
    try:
        fields = pydantic_core.from_json(text)
    except ValueError as error:
        raise ValueError(f"is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError("must be a JSON object")
    return fields


def fields_of(body: bytes) -> dict[str, Any]:
    try:
        return json_object(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise RequestError(f"The body {error}.") from None


class Body(BaseModel):
    """A JSON object in which null means absent, and nothing is dropped silently."""

    # Not strict, since vLLM is not: its clients may send 16.0 or "16" for 16.
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    # Options that exist elsewhere and cannot be honoured, each with the values at which it asks for nothing.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _explain(error) from None

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be an object")
        known = _names(cls)
        for name, value in fields.items():
            if name in known or value is None:
                continue
            if name not in cls.unsupported:
                guesses = difflib.get_close_matches(name[:100], [*known, *cls.unsupported], n=1)
                raise BadField(name, "is not a known field" + "".join(f"; did you mean {g!r}?" for g in guesses))
            if value not in (neutral := cls.unsupported[name]):
                hint = f"; leave it out or send {pydantic_core.to_json(neutral[0]).decode()}" if neutral else ""
                raise BadField(name, "is not supported" + hint)
        return {name: value for name, value in fields.items() if value is not None and name in known}


@cache
def _names(kind: type[Body]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in kind.model_fields.items())


class BadField(ValueError):
    """What a check of a whole object raises, to blame one field."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(problem)
        self.name = name


def _explain(error: ValidationError) -> RequestError:
    first = error.errors(include_url=False, include_input=False)[0]
    cause = first.get("ctx", {}).get("error")
    path = [*first["loc"], cause.name] if isinstance(cause, BadField) else first["loc"]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path if step != "[key]")
    param = "".join(steps).removeprefix(".")
    if first["type"] == "missing":
        problem = "is required"
    else:
        problem = str(cause) if cause else f"is invalid: {first['msg'][0].lower()}{first['msg'][1:]}"
    return RequestError(f"{quoted(param)} {problem}{'' if problem.endswith('?') else '.'}", param=param[:100])
