"""Convolutions with both a dilated input and a stride, computed phase by phase."""
