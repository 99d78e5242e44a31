"""The caller's side: it checks and copies values into the queue, and leaves the disk to the writer."""
