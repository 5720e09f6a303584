"""Decides what runs a convolution. A handler cannot fall back, so this happens at lowering."""
