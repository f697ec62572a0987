"""The handles that users hold. The front doors reach the runtime only through this package."""
