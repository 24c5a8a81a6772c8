"""From a plan to a finished run: the cases as pytest items, the background and the judge."""
