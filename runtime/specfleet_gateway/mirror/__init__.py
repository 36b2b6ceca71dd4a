"""Sends a canary copies of requests, drops its responses, and counts how they compare with the originals."""
