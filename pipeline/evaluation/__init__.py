"""A model and tasks to a score: generation or a forward pass, and then the metrics."""
