# The two halves of `make test` that run side by side. The top Makefile runs its own targets one at a time.
.PHONY: both runtime others

both: runtime others

runtime:
	$(PYTEST) -m "not alone" tests/runtime

others:
	$(PYTEST) -m "not alone" --ignore=tests/runtime
