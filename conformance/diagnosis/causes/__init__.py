"""The known causes, with one module for each subject.

Each decorated function tests for one cause (see cause.py). Where a list is tried with `first`, the
order of the functions in the module decides which cause is reported. An attribute such as
`control_passes` runs an experiment, so a test checks the cheap facts first.
"""
