"""The known causes, by subject. Each is a sentence and its test of the evidence."""
