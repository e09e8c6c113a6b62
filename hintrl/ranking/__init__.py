"""The testbed: tiny tasks on which methods are ranked, and the published results."""
