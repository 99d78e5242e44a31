"""Write rows in each export format, with the encoders that a live run uses."""

import time
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path

from steptally.cli.output import note
from steptally.formats.csv.sink import Csv
from steptally.formats.events.mindspore import MindSpore
from steptally.formats.events.sink import EventSink
from steptally.formats.events.tensorboard import TensorBoard
from steptally.formats.jsonl.sink import Jsonl
from steptally.reading import frames
from steptally.reading.reader import NOT_METRICS
from steptally.schema.layout import ROOT_STEP, STEP, TIME, Row

# Starts a pass over the rows, under a label for the progress bar.
ReadRows = Callable[[str], Iterator[Row]]

_BATCH_ROWS = 1000


def write_jsonl(read: ReadRows, path: Path) -> int:
    count, sink = 0, Jsonl()
    with path.open("xb") as file:
        for batch in _batches(read("Writing")):
            file.write(sink.encode(batch))
            count += len(batch)
    return count


def write_csv(read: ReadRows, path: Path) -> int:
    """Read twice, since the header needs every key and the rows may not fit in memory."""
    count, syntax = 0, Csv().csv_syntax
    keys: Row = {STEP: None, TIME: None}
    for row in read("Finding the columns"):
        count += 1
        if not row.keys() <= keys.keys():
            keys |= dict.fromkeys(row)
    _, table = syntax.encode(syntax.empty_header, [dict.fromkeys(keys, 0)])
    with path.open("xb") as file:
        file.write(syntax.header_line(table))
        for batch in _batches(islice(read("Writing"), count)):  # A live run has grown since.
            body, needed = syntax.encode(table, batch)
            if needed != table:
                raise ValueError("the run gained a key while it was read; try again")
            file.write(body)
    return count


def write_parquet(read: ReadRows, path: Path) -> int:
    pyarrow = frames.require("pyarrow", "Exporting to Parquet")
    parquet = frames.require("pyarrow.parquet", "Exporting to Parquet")
    from steptally.reading.columns import from_rows  # It loads numpy.

    found = from_rows(read("Reading"))
    columns = {key: column.as_list(found.height) for key, column in found.columns.items()}
    table = pyarrow.table({key: frames.with_one_type(values)[0] for key, values in columns.items()})
    with path.open("xb") as file:
        parquet.write_table(table, file)
    return int(table.num_rows)


def write_events(read: ReadRows, directory: Path, sink: EventSink) -> int:
    count, now = 0, time.time()
    left_out: set[str] = set()
    events = filter(None, (_as_event(row, now, left_out) for row in read("Writing")))
    if first := next(events, None):
        directory.mkdir(parents=True, exist_ok=True)
        with (directory / sink.next_file_name([], now)).open("xb") as file:
            file.write(sink.preamble(first[TIME], None, None))
            for batch in _batches(chain([first], events)):
                file.write(sink.encode(batch))
                count += len(batch)
    if left_out:
        names = ", ".join(sorted(left_out)[:5]) + (", ..." if len(left_out) > 5 else "")
        note(f"warning: only numbers are exported to event files; left out values of {names}.")
    return count


def _as_event(row: Row, now: float, left_out: set[str]) -> Row | None:
    step = row[STEP]
    if not isinstance(step, int) or not -(1 << 63) <= step < 1 << 63:
        raise ValueError(f"step {step} is not a whole number of 64 bits")
    event = {}
    for key, value in row.items():
        if key not in NOT_METRICS and value is not None:
            if isinstance(value, int | float):
                event[key] = float(value)
            else:
                left_out.add(key)
    if not event:
        return None
    root = {ROOT_STEP: row[ROOT_STEP]} if isinstance(row.get(ROOT_STEP), int) else {}
    has_time = isinstance(row.get(TIME), int | float)
    return {STEP: step, TIME: row[TIME] if has_time else now, **root, **event}


def _batches(rows: Iterator[Row]) -> Iterator[list[Row]]:
    return iter(lambda: list(islice(rows, _BATCH_ROWS)), [])


FILE_WRITERS = {"csv": write_csv, "jsonl": write_jsonl, "parquet": write_parquet}
EVENT_SINKS: dict[str, Callable[[], EventSink]] = {
    "tensorboard": TensorBoard,
    "mindspore": MindSpore,
}
