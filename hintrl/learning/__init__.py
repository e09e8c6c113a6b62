"""From graded groups to updated weights: the host's side of the update."""
