"""The failure that Specfleet exists for, staged in the sandbox."""
