"""A conformance suite for the tcpreduce protocol.

The command, the pytest plugin's options and the file formats are public. These modules are not,
except for the names in `conformance.testing`.

PYTEST_DONT_REWRITE: without this marker, pytest warns if a program imports the package before it
starts a session.
"""
