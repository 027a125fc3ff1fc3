"""Which sequences run in each step, and where their keys and values go."""
