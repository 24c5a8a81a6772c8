"""Renders a run's results for the terminal, and as JSON, JUnit, Markdown and HTML."""
