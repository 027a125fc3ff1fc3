"""The stored format: .bin/.idx pairs and their manifest."""
