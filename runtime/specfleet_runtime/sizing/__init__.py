"""Predicts, from config.json alone, what a model needs and how fast it decodes."""
