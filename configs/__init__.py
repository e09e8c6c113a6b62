"""Recipes and method presets."""
