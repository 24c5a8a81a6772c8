"""Judging an ordinary program from outside."""
