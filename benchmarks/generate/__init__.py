"""Generation against its peers. `python -m benchmarks.generate --help` says how to run it."""
