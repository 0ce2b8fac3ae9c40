"""The maths, as pure functions of arrays. Nothing here knows an env or a model."""
