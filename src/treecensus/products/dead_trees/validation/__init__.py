"""Validation of dead crowns against field and survey data."""
