"""Golden checks: prompts whose answers are scored, and compared with a baseline."""
