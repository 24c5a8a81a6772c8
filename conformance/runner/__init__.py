"""From a request to a finished run: configuration, planning and judging."""
