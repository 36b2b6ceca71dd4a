"""The server's part in learning a drafter: it keeps the weights, stores them, and passes them between pods."""
