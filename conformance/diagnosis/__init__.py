"""From a violation to its cause and its trigger, once the case is over."""
