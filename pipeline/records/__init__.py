"""Finding shards, and reading their lines as records."""
