"""Reading the reports of sanitizers, race detectors and valgrind from a log."""
