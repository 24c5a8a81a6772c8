"""The suite's own ends of TCP connections, and the reading of packet captures."""
