"""The cases of `family_harness`. Each module has a dict `CASES`, and is found without being listed."""
