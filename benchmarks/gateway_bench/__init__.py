"""Measures the gateway against its three targets."""
