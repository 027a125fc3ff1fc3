"""Requests, the scheduler, the model step, and constraints, sampling and beams."""
