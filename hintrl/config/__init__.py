"""Loads, overrides and checks configs, and turns them into the settings that the lower layers take."""
