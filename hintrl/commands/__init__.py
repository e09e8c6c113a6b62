"""Each command as a Python function. Its parameters are its flags too: see `flags.py`."""
