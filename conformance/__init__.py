"""A conformance suite for the tcpreduce protocol.

Its public surface is the command, the pytest plugin's options and the file formats, not these
modules.
"""
