"""A conformance suite for the tcpreduce protocol.

Its public surface is the command, the pytest plugin's options and the file formats, not these
modules.

PYTEST_DONT_REWRITE: pytest would warn if a program had imported this before starting a session.
"""
