"""The paths by which saved models of format 1 may name three public classes."""
