"""Text to token ids, and ids back to text."""
