"""The public functions, which `treecensus` loads on first use."""
