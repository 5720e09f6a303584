"""Fast, readable convolution kernels for JAX."""
