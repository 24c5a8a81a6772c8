"""The mutants: variants of a small correct port, which test the suite itself.

Each mutant is a subclass of `Plain`. A class marked `@fault` has one deliberate bug, which the
suite must catch. A class marked `@legal` is unusual but correct, and must pass every `must` case.
"""
