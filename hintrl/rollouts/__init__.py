"""Runs methods over problems: the scheduler, and what serves each request."""
