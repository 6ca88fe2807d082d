"""The STAC catalog of a store."""
