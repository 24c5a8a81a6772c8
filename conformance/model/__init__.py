"""The data that the layers pass on: cases, events, violations and results. No pytest."""
