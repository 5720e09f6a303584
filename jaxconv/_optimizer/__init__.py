"""optimize(): finds the steps around each convolution of an unedited function, and fuses them."""
