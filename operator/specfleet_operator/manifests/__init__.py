"""The objects that a deployment owns, as pure functions of its spec and its records."""
