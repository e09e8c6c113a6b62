"""Config in, parts out. No layer below sees a `ConfigDict`."""
