"""Runs a step plan on the device: draft, verify, commit."""
