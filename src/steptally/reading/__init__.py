"""Read runs, ours and other tools'. Reading never writes, locks or samples."""

from steptally.reading.run import Run, open_run, read_lined_json, read_stats
from steptally.reading.runs import open_runs

__all__ = ["Run", "open_run", "open_runs", "read_lined_json", "read_stats"]
