"""Judging a packet capture."""
