"""Formatting Python with black or ruff. The result depends on the text alone, never on load."""
