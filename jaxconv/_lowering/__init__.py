"""Turns the primitives into custom calls, or into lax's convolutions."""
