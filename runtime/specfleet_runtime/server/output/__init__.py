"""From the engine's tokens to an answer: text, stop strings and tool calls."""
