"""What is told about requests: statistics, metrics and spans."""
