"""Ancillary layers: land cover, zones, phenology and other maps."""
