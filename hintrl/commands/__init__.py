"""Each command as a Python function, and the assembly of parts that they share."""
