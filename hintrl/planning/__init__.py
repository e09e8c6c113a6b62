"""Compiles a job for a TPU slice that is not there, and adds up its memory."""
