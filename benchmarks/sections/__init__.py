"""One module a section. Each has `async def run(bench)`, which records into its tables."""
