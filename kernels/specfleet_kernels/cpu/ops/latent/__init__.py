"""The kernels of latent attention."""
