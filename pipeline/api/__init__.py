"""The HTTP app and the endpoint profile, around an engine."""
