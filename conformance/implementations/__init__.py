"""The built-in adapters, and how they are built."""
