"""Clients that measure any OpenAI-compatible server."""
