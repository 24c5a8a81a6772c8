"""Scenarios: the notation, the protocol's model, the interpreter, the shrinker and generators."""
