"""Explains a violation after its case has ended. Nothing here changes the case's outcome.

A *cause* names the port's mistake, such as "the count is in bytes"; start at diagnose.py. A
*trigger* says what the failure depends on, such as "from round 256"; start at trigger.py. Both work
from the violation's events (evidence.py) and from short runs of the port (experiments.py).
"""
