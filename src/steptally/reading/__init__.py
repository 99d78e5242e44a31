"""Read runs, ours and other tools'. Reading never samples, and never writes into a run."""

from steptally.reading.run import Run, open_run, open_runs, read_lined_json, read_stats

__all__ = ["Run", "open_run", "open_runs", "read_lined_json", "read_stats"]
