"""The public API for users' own tests."""
