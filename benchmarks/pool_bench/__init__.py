"""A target with no draft pool, a dead one and a live one."""
