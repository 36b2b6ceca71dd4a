"""Pure functions of a snapshot and a clock. `decision.decide` is the way in."""
