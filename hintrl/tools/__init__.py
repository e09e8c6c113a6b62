"""Runs a user's tools and environments, in worker processes that can be replaced. Nothing here imports JAX."""
