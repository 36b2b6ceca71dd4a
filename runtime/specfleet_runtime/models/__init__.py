"""Model families, each written once over the kernels."""
