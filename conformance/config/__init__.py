"""Reads what the user asks for: options, the configuration, known failures and scenario files."""
