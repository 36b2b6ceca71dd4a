"""HTTP and gRPC in front of the engine process. It owns text; the engine sees only token ids."""
