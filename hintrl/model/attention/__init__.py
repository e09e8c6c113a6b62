"""Softmax attention. `interface` says what a kernel does, and `plain`, `tpu` and `gpu` each have a device's kernels."""
