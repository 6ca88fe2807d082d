"""Data sources for imagery and ancillary layers."""
