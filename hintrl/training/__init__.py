"""Training: batches of graded groups, the update, and the loop around them."""
