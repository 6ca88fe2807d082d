"""Single-page HTML report of a run's results."""
