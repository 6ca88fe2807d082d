"""Algorithms on arrays and geometries, with no storage or STAC dependencies."""
