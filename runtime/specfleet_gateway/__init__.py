"""The external processor behind Envoy: redaction, routing and circuit breaking."""
