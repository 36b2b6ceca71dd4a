"""The OpenAI and gRPC wire formats."""
