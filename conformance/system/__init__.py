"""The suite's use of the operating system: the event loop, processes, logs and TCP ports."""
