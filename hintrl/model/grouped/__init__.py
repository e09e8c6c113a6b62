"""Grouped matmuls, in which each row meets the matrix of its own expert."""
