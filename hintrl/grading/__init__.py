"""Verdicts on responses. Nothing here imports JAX, so the worker processes stay small."""
