"""The operating system: the event loop, processes and ports."""
