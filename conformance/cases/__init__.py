"""The conformance cases, in `test_*` modules by subject, and the helpers that they share.

A case's id does not depend on the name of its module or of its test.
"""
