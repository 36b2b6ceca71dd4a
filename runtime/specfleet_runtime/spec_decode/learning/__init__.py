"""Learns a recurrent head from the engine's own traffic, while it serves.

The `reservoir` keeps hidden states that serving has computed. The `trainer` fits a head to them, and now and then takes
a `snapshot` of it. A `trial` scores that on requests that came later, and a winner is put in the `slot`, from which it
drafts. The `learner` runs all this in short slices between steps, at the times that `pacing` allows, and within the
bytes that `memory` states.
"""
