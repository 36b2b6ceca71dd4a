"""`make bench-learning`: what a drafter that learns from live traffic wins back."""
