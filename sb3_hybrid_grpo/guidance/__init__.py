"""Starting from a controller, and planning with a trained policy."""
