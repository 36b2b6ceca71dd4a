"""The kernels around latent attention. Attention itself is `attention/paged.py`."""
