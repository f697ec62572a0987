"""Checking that a backend computes what the model says, before it serves anyone."""
