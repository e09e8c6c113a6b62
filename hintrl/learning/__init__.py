"""From graded groups to new weights: packing on the host, and the pure update."""
