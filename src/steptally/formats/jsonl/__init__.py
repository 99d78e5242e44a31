"""JSON lines, and the JSON documents of other tools."""
