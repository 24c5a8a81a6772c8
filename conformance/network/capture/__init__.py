"""Reads a packet capture, from the file to the bytes of each TCP stream.

`compression` unpacks the file, and `packets` yields its packets. `segments` finds the TCP segment
in an ordinary packet, and `layers` in any other. `reassembly` puts the segments in order.
"""
