"""Banned words, forced words and stops."""
