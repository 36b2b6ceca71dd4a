"""The gRPC API, `specfleet.v1.Inference`. Its generated code is in `specfleet_protocol.v1`."""

GRPC_PREFIX = "/specfleet.v1.Inference/"
GENERATE_PATH = f"{GRPC_PREFIX}Generate"
GRPC_PATHS = (GENERATE_PATH, f"{GRPC_PREFIX}Tokenize", f"{GRPC_PREFIX}Detokenize")
