"""What a job needs before it is run: its memory from shapes, and its time from a simulation."""
