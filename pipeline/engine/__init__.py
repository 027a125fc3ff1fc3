"""Constrained generation: schedule, run the model, choose tokens. No Ray."""
