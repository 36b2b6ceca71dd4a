"""What the operator and the runtime agree on: the resource, runtime settings and statistics."""
