"""Benchmarks and batch inference: from a data file to saved predictions, and from those to a score."""
