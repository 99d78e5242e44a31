"""steptally beside other ways to log. Run `python -m benchmarks`; see docs/development/benchmarks.md."""
