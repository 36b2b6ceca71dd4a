"""A real one-node Kubernetes, the images that it runs, and the demo."""
