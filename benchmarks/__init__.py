"""steptally beside other ways to log. docs/development/benchmarks.md has the method."""
