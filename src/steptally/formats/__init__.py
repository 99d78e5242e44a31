"""A folder for each file format, with all that writes, repairs and reads it."""
