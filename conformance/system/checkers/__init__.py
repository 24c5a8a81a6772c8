"""Reads the reports of checkers (sanitizers, race detectors and valgrind) from a log."""
