"""Going back to a state by saving the contents of an env's objects, and putting them back in place."""
