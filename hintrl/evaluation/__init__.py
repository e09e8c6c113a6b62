"""Scores on benchmarks: what is stored, and the statistics."""
