"""Synthetic data, local servers and simulations that the tests and the benchmarks share."""
