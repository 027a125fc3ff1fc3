"""One forward pass, and the weights of each model family laid out for it."""
