"""Batched decoding over slots. `hintrl.model` has the legend of array axes."""
