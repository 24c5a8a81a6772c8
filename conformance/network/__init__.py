"""The suite's own ends of TCP connections."""
