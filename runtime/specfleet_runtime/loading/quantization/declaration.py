"""What a checkpoint's config says about the format of each of its matrices.

That is enough to refuse or size a model before its weights are downloaded. Loading also looks at the tensors, so a
matrix that the config fails to list as unquantised is still read correctly.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from specfleet_api.settings import Activations
from specfleet_runtime.loading import tensor_names
from specfleet_runtime.loading.quantization.bf16 import BF16
from specfleet_runtime.loading.quantization.weight_format import WeightFormat
from specfleet_runtime.loading.weight_spec import MatrixSpec

IN_ANY_LAYER = r"(model|mtp)\."  # which leaves out the LM head


class UnsupportedQuantizationError(Exception):
    """Its message names the quantisation."""


class Rule(NamedTuple):
    """Gives a format to the matrices whose names start as one of the patterns does."""

    patterns: tuple[re.Pattern[str], ...]
    weight_format: WeightFormat

    @classmethod
    def for_regexes(cls, regexes: Iterable[str], weight_format: WeightFormat) -> "Rule":
        return cls(tuple(map(re.compile, regexes)), weight_format)

    @classmethod
    def for_modules(cls, names: Iterable[str] | None, weight_format: WeightFormat) -> "Rule":
        """A name covers all that is inside its module. It may leave out its first parts, and have `*` for any text."""
        if isinstance(names, str):
            raise TypeError("a list of names is needed")
        choices = "|".join(re.escape(name).replace(r"\*", ".*") for name in names or ())
        return cls.for_regexes([rf"(.*\.)?({choices})(\.|$)"] if choices else [], weight_format)


@dataclass(frozen=True)
class DeclaredFormats:
    """The first rule that matches decides. A matrix that none matches is not quantised."""

    rules: tuple[Rule, ...] = ()

    @cached_property
    def quantized_formats(self) -> tuple[WeightFormat, ...]:
        return tuple(dict.fromkeys(rule.weight_format for rule in self.rules if rule.weight_format.is_quantized))

    @property
    def split_alignment(self) -> int:
        return math.lcm(*(weight_format.split_alignment for weight_format in (BF16, *self.quantized_formats)))

    @property
    def takes_fp8_activations(self) -> bool:
        return any(weight_format.takes_fp8_activations for weight_format in self.quantized_formats)

    @property
    def activations(self) -> Activations:
        """FP8, if that is declared for all the weights that can take it."""
        declared = {each.declared_activations for each in self.quantized_formats if each.takes_fp8_activations}
        return "fp8" if declared == {"fp8"} else "bf16"

    def format_of(self, prefix: str, spec: MatrixSpec) -> WeightFormat:
        """A config may name a matrix as any wrapper would, and an expert's as in either layout."""
        if not self.rules:
            return BF16
        plain_names = [f"{prefix}.{layout.name}".removeprefix(".") for layout in spec.layouts()]
        names = [spelling for name in plain_names for spelling in tensor_names.spellings(name)]
        for rule in self.rules:
            if any(pattern.match(name) for pattern in rule.patterns for name in names):
                return rule.weight_format
        return BF16
