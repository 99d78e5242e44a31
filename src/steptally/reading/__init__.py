"""Read runs, ours and other tools'. Reading never writes, locks or samples."""

from steptally.reading.run import Run, open_run, read_lined_json, read_stats

__all__ = ["Run", "open_run", "read_lined_json", "read_stats"]
