"""The caller's side: it checks values and copies them into the queue, for the writer."""
