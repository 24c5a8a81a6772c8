"""Planted faults and unusual legal ports, against which the suite itself is scored."""
