"""The resource's units. Each is text in YAML and a number in Python."""

import re
from datetime import UTC, datetime
from fractions import Fraction
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, PlainSerializer, WithJsonSchema

NUMBER = r"[0-9]{1,19}(\.[0-9]{1,9})?"
SECONDS = {"ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
BYTES = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
DURATION = r"^([0-9]{1,5}(\.[0-9]{1,6})?(ms|s|m|h)){1,3}$"
SIZE = rf"^{NUMBER}(Ki|Mi|Gi|Ti|k|M|G|T)?$"
PERCENT = r"^[0-9]{1,2}(\.[0-9]{1,6})?%$"


def _checked(text: object, pattern: str, example: str) -> str:
    if not isinstance(text, str) or not re.fullmatch(pattern, text):
        raise ValueError(f"{text!r} is not written like {example}")
    return text


def parse_duration(text: object) -> float:
    parts = re.findall(r"([0-9.]+)([a-z]+)", _checked(text, DURATION, "120ms, 60s or 1h30m"))
    return sum(float(number) * SECONDS[unit] for number, unit in parts)


def parse_size(value: object) -> int:
    text = _checked(str(value), SIZE, "512Mi or 2Gi")
    number = text.rstrip("kKMGTi")
    return int(Fraction(number) * BYTES[text.removeprefix(number)])


def parse_percent(text: object) -> float:
    return float(_checked(text, PERCENT, "1% or 0.5%")[:-1]) / 100


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.3g}ms"
    return f"{seconds:.3g}s" if seconds < 120 else f"{seconds / 60:.4g}m"


def parse_time(value: str | float) -> float:
    return datetime.fromisoformat(value).timestamp() if isinstance(value, str) else value


def _datable(seconds: float) -> float:
    if not -(2**35) < seconds < 2**37:  # the years 881 to 6325
        raise ValueError("it is too far in the past or the future")
    return seconds


def format_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def _text(unit: str, pattern: str) -> WithJsonSchema:
    return WithJsonSchema({"type": "string", "maxLength": 48, "pattern": pattern, "x-unit": unit})


INT_OR_STRING: dict[str, Any] = {"x-kubernetes-int-or-string": True}

Duration = Annotated[float, BeforeValidator(parse_duration), _text("duration", DURATION)]  # seconds
Percent = Annotated[float, BeforeValidator(parse_percent), _text("percentage", PERCENT)]  # 0 to 1
Size = Annotated[int, BeforeValidator(parse_size), WithJsonSchema({**INT_OR_STRING, "pattern": SIZE, "x-unit": "size"})]
Time = Annotated[  # seconds since the epoch
    float,
    BeforeValidator(parse_time),
    AfterValidator(_datable),
    PlainSerializer(format_time),
    WithJsonSchema({"type": "string", "format": "date-time", "x-unit": "time"}),
]
