"""An offline demonstration on a synthetic landscape."""
