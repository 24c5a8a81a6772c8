"""One model of results, and the reports that are drawn from it."""
