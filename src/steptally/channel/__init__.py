"""What the caller and the writer share: the queue, its records, and control messages."""
