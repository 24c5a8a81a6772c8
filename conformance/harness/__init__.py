"""The adapter client, and the worlds that a case is given."""
