"""Tool calls: how each family of models writes them, and the parsers that read them as they arrive."""
