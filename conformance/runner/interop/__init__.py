"""Implementations against each other."""
