"""One thin module per command: flags, settings, one call."""
