"""What clients see of an engine: HTTP routes, the endpoint profile, samples files."""
