"""From a request to what the engine is asked: token ids, sampling and a grammar."""
