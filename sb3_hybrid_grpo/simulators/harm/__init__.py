"""Keeping branches from acting on the world outside their env."""
