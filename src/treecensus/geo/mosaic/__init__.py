"""Mosaicking of multiple scenes into one image."""
