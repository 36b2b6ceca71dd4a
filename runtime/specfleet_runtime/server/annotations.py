"""The pod's annotations, read from the downward API's file, in which each line is `key="value"`."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from specfleet_api.learning import LEARNING_ANNOTATION, LearningConfig
from specfleet_api.pod import (
    BEHIND_GATEWAY_ANNOTATION,
    DRAIN_ANNOTATION,
    FIRST_TOKEN_ANNOTATION,
    K_ANNOTATION,
    MIN_ACCEPTANCE_ANNOTATION,
    OWNER_ANNOTATION,
    TIME_PER_TOKEN_ANNOTATION,
)
from specfleet_api.settings import MAX_K
from specfleet_runtime.engine.messages import RuntimeConfig

POLL_SECONDS = 0.1

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AnnotatedConfig(RuntimeConfig):
    """The settings that annotations can change while the pod runs."""

    drain: bool = False
    learning_config: LearningConfig | None = None
    behind_gateway: bool = False
    owner: str = ""


class _AnnotationRule(NamedTuple):
    field: str  # This is a field of `AnnotatedConfig`.
    parse: Callable[[str], Any]
    is_valid: Callable[[Any], bool]
    expected: str


def _parse_learning(escaped: str) -> LearningConfig:
    """The kubelet escapes the quotes within a value, as JSON does."""
    return LearningConfig.model_validate_json(json.loads(f'"{escaped}"'))


_BOOLEANS = {"true": True, "false": False}
_RULES = {
    K_ANNOTATION: _AnnotationRule("k", int, lambda k: 0 <= k <= MAX_K, f"a whole number from 0 to {MAX_K}"),
    MIN_ACCEPTANCE_ANNOTATION: _AnnotationRule(
        "min_acceptance", float, lambda share: 0 <= share <= 1, "a number from 0 to 1"
    ),
    TIME_PER_TOKEN_ANNOTATION: _AnnotationRule(
        "time_per_token", float, lambda seconds: seconds > 0, "seconds, above 0"
    ),
    FIRST_TOKEN_ANNOTATION: _AnnotationRule(
        "time_to_first_token", float, lambda seconds: seconds > 0, "seconds, above 0"
    ),
    LEARNING_ANNOTATION: _AnnotationRule("learning_config", _parse_learning, lambda _: True, "the operator's JSON"),
    DRAIN_ANNOTATION: _AnnotationRule("drain", _BOOLEANS.get, lambda drain: drain is not None, "true or false"),
    OWNER_ANNOTATION: _AnnotationRule("owner", str, bool, "the resource's uid"),
    BEHIND_GATEWAY_ANNOTATION: _AnnotationRule(
        "behind_gateway", _BOOLEANS.get, lambda value: value is not None, "true or false"
    ),
}


class AnnotationWatcher:
    """An absent annotation means the flag's value. A bad one, or a file that cannot be read, changes nothing."""

    def __init__(self, path: Path | None, flags: AnnotatedConfig) -> None:
        self.config = flags
        self._path = path
        self._flags = flags
        self._last_text: str | None = ""  # It is None while the file cannot be read.
        self.refresh()

    async def changes(self) -> AsyncIterator[AnnotatedConfig]:
        while self._path:
            before = self.config
            await asyncio.sleep(POLL_SECONDS)
            self.refresh()
            if self.config != before:
                yield self.config

    def refresh(self) -> None:
        if self._path is None:
            return
        try:
            text = self._path.read_text(errors="replace")  # The kubelet keeps it in memory, so this cannot block.
        except OSError as error:
            if self._last_text is not None:
                log.warning("Cannot read the annotations in %s: %s", self._path, error.strerror)
            self._last_text = None
            return
        if text != self._last_text:
            self._last_text = text
            self.config = self._parse(text)

    def _parse(self, text: str) -> AnnotatedConfig:
        config = self._flags
        for line in text.split("\n"):
            key, _, quoted_value = line.partition("=")
            if key in _RULES:
                config = replace(config, **{_RULES[key].field: self._parse_value(key, quoted_value)})
        return config

    def _parse_value(self, key: str, quoted_value: str) -> Any:
        rule = _RULES[key]
        with suppress(ValueError):
            value = rule.parse(quoted_value.strip().strip('"'))
            if rule.is_valid(value):
                return value
        log.warning("Ignoring the annotation %s=%.40r: it must be %s", key, quoted_value, rule.expected)
        return getattr(self.config, rule.field)
