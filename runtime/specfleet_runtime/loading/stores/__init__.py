"""Loads checkpoints from S3 buckets and OCI registries, through a local cache."""
