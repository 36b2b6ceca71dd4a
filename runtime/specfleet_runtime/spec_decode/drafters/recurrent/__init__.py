"""A recurrent head: a small MLP that starts from the target's last hidden state, and is fed each draft token in turn.

It has no attention, and so no KV cache. That is why a running engine can gain one, change its weights, or drop it.
"""

from specfleet_runtime.spec_decode.drafters.recurrent.drafter import RecurrentDrafter

__all__ = ["RecurrentDrafter"]
