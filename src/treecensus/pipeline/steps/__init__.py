"""The steps and step helpers that products share."""
