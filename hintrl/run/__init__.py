"""A training run: its loop, and what it keeps in its workdir."""
