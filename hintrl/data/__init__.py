"""Problems: reading them, holding some out, and the order in which they are trained on."""
