"""Tolerant reading of user-supplied tables, and spreadsheet-safe CSV writing."""
