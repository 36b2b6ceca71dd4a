"""DFlash: a few decoder layers that draft a whole block of tokens in one pass (arXiv 2602.06036)."""

from specfleet_runtime.spec_decode.drafters.dflash.drafter import DflashDrafter

__all__ = ["DflashDrafter"]
