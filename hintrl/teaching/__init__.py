"""Teachers, their stored replies, and the leak check. No JAX."""
