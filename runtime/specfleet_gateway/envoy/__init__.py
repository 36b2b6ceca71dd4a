"""Envoy itself: its process, its configuration and its access log."""
