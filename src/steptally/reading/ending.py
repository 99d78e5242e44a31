"""Begin to read a file near its end, so that its last rows cost no more in a long run."""

from collections.abc import Callable, Iterator

from steptally.formats.cursor import BLOCK_BYTES, stamp
from steptally.reading.logfile import FileReader, LogFile
from steptally.schema.layout import Row

_WINDOW_BYTES = [(16 << 10) * 8**power for power in range(5)]


def near_end(
    log: LogFile,
    step_key: str | None,
    *,
    is_enough: Callable[[Iterator[Row]], bool],
    quiet: bool = False,
) -> FileReader:
    """Return a reader that has enough rows before it, or else all of them."""
    size = stamp(log.path)[0]
    for offset in (size - window for window in _WINDOW_BYTES if size - window > BLOCK_BYTES):
        trial = FileReader(log, step_key, quiet=True)
        if not trial.skip_to(offset):
            break
        batches = trial.batches(final=True)
        has_enough = is_enough(row for batch in batches for row in batch.flat_rows())
        for _ in batches:
            pass
        # What looks like damage may be a wrong start, and a warning needs the line's number.
        if trial.cursor.has_faults:
            break
        if has_enough and (reader := FileReader(log, step_key, quiet=quiet)).skip_to(offset):
            return reader
    return FileReader(log, step_key, quiet=quiet)
