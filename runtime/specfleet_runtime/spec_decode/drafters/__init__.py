"""The drafters. Start with `interface.py`, which explains their life cycle and how to add one.

Each type of drafter is the module of its name: `suffix`, `model`, `medusa`, `eagle3`, `mtp`, `dflash` and `recurrent`.
All but the first grow their trees with `tree_drafter`. The last five are *heads*: small networks that draft from the
target's hidden states.
"""
