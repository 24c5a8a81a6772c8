"""Plain data that the layers share: cases, events, violations and results. It needs no pytest."""
