"""Going back to a state by a reset and the same actions."""
