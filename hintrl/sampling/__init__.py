"""Batched decoding over a pool of pages. `hintrl.model` has the legend of array axes."""
