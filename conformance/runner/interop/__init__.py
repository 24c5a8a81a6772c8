"""The cases of `interop`, which tests implementations against each other."""
