"""Splits a reply into reasoning, content and tool calls.

`reply_format` finds out from the chat template which markers and which of the `call_forms` a model writes.
`reply_parser` splits the text as it arrives, and hands each call to `call_reader`. `reply_reader` turns the
result into deltas and gives calls their ids, and `reply_entries` keeps it in the log.
"""
