"""Carries out a decision."""
