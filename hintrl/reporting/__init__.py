"""Compares runs in one HTML page. It only reads workdirs, so a run may be in progress."""
