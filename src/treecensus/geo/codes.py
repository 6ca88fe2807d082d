"""Sentinel values in predictions and masks."""

UNOBSERVED = 255
