"""Checks and times the ways to run a convolution."""
