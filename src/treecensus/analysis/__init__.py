"""Analyses of finished runs: change, validation, reports and dashboard styles."""
