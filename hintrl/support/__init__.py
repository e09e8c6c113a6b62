"""Plumbing that every layer uses. None of it knows of models or methods."""
