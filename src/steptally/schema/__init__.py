"""What a run keeps on disk: the names and limits, and the records beside the rows."""
