"""Splitting a reply into reasoning, content and tool calls."""
