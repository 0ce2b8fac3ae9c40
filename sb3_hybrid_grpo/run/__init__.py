"""One call of ``learn``: its budget, its curve and its checkpoints."""
