"""steptally beside other ways to log. Run `python -m benchmarks`; see docs/benchmarks.md."""
