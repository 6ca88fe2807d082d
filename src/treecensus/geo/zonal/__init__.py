"""Zonal statistics over grid cells and polygons."""
