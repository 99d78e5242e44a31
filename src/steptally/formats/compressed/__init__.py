"""JSON lines in zstd frames, which we write, or in gzip members, which we only read."""
