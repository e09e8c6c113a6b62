"""The recipes. Each has a `get_config(method)` that gives a ConfigDict."""
