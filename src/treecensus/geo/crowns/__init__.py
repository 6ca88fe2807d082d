"""Delineation of individual crowns from energy levels."""
