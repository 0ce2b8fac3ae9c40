"""Collectors: they step envs and simulators, record what happened, and estimate nothing."""
