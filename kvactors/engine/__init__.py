"""Running a model on one device. Synchronous, and used by one thread at a time."""
