"""Change detection between runs of different years."""
