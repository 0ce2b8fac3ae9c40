"""The adapter to SB3: a model's options, its loop, and its files."""
