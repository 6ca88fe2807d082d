"""Readers and writers for object storage, rasters, vectors and tables."""
