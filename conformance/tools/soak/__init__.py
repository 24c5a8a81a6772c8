"""The `soak` command, which plays random scenarios against ports for a given time."""
