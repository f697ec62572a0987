"""Read-only views of conversations and runtimes, as the plain data that the widgets draw."""
