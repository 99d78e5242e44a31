"""The caller's side: it checks and copies values into the queue, and never waits for a disk."""
