"""The values that describe a convolution."""
