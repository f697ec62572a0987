"""Conversations as actors, the workers that run devices, and the supervisor over both."""
