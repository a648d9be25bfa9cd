"""Benchmarks that make the figures in `docs/results.md`. They are not installed with the package."""
