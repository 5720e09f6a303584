"""Measuring convolutions, and remembering which way to run each was fastest."""
