"""A conversation's token log, and its tree of messages."""
