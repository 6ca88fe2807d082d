"""Imagery from local or remote files."""
