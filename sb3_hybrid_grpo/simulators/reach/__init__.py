"""Whether branches could act on the world outside their env, told from what its code can reach."""
