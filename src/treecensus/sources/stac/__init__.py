"""Imagery from STAC APIs."""
