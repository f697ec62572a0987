"""A thread for each device, and the choice between devices."""
