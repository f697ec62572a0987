"""Plumbing that every layer may use: threads, validation, and reading messages and records."""
