"""Validation against reference data, stratified sampling, estimation and label suggestions."""
