"""Spatial indexing: 1° tiles, pixel grids and pixel windows."""
