"""Each type of drafter, by the name that users give it."""

from collections.abc import Callable

from specfleet_api.settings import DrafterSettings, DrafterType
from specfleet_runtime.drafters.interface import Drafter, Target
from specfleet_runtime.drafters.model import ModelDrafter
from specfleet_runtime.drafters.suffix import SuffixDrafter

KINDS: dict[DrafterType, Callable[[DrafterSettings, Target], Drafter]] = {
    "model": ModelDrafter,
    "suffix": lambda settings, target: SuffixDrafter(),
}
