"""The gRPC package `specfleet.v1`: `inference.proto` and the stubs generated from it."""
