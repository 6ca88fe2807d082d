"""Benchmarks of treecensus against baseline implementations."""
