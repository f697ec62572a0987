"""Turns text into token ids, and ids back into text."""
