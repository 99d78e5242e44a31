"""A run's directory on the disk. Everything here blocks, and nothing knows of the queue."""
