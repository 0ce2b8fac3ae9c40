"""Telling what an env was set up with from what it counts or draws, so that a checkpoint knows its own env."""
