"""JSON schemas from Python's types and functions, for `json_schema=` and `tools=`."""
