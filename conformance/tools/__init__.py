"""The commands beside `run` and `interop`: soak, probe, decode, bench and mutants."""
