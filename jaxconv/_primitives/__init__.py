"""The JAX primitives, and their rules."""
