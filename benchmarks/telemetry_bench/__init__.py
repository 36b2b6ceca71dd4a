"""What telemetry costs, and what the risk score can tell."""
