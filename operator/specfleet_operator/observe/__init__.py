"""Reads the cluster and the pods into a snapshot."""
