"""The server behind `serve` and `index`: dashboard, STAC API, metrics and pgSTAC indexer."""
