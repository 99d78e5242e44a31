"""Making a file that was there before us safe to append to. What is cut off is kept aside."""

import csv
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from steptally.layout import PRIVATE_DIR
from steptally.sinks import Csv, Jsonl, Sink
from steptally.sinks.jsonl import parse_line
from steptally.writer import disk, extents

_TOTAL = re.compile(rb'("(?:[^"\\]|\\.)*)/total":([-+.e\d]+),\1/per_second"')


def scan_file(path: Path, sink: Sink, progress: Callable[[], None]) -> tuple[int, int | None]:
    """Return the size of the file's whole records, and their highest step."""
    size, highest = 0, None
    with path.open("rb") as file:
        try:
            for count, span in enumerate(sink._spans(file)):
                size += span.size
                if span.step is not None and (highest is None or span.step > highest):
                    highest = span.step
                if not count % 4096:
                    progress()
        except NotImplementedError:
            size = path.stat().st_size
    return size, highest


def mend_tail(path: Path, sink: Sink, whole_size: int, *, foreign: bool) -> str | None:
    """End the file on a whole record. Return a warning if that meant cutting something off."""
    with path.open("rb") as reader:
        _, table = extents.read_header(reader, sink)
        reader.seek(whole_size)
        tail = reader.read()
    if not tail:
        return None
    ending = b""
    if isinstance(sink, Jsonl) and parse_line(tail) is not None:
        ending = b"\n"
    elif isinstance(sink, Csv) and foreign and b"\0" not in tail:
        full_width = table is None or len(sink._split(tail)) == len(table.columns)
        if full_width and tail.count(sink._quote) % 2 == 0:
            ending = b"\n" if tail.endswith(b"\r") else (table or sink._empty_table()).line_end
    aside = path.parent / PRIVATE_DIR / "torn" / f"{path.name[:200]}.{zlib.crc32(tail):08x}"
    if not ending:
        disk.make_directories(aside.parent)
        disk.write_whole(aside, [tail])
    with disk.File(path) as file:
        if ending:
            file.seek(0, 2)
            file.write(ending)
            return None
        file.cut(whole_size)
    return f"{path} ended in a torn record. Its {len(tail):,} bytes were moved to {aside}."


def check_foreign(path: Path, sink: Sink) -> None:
    """Refuse a file that another tool wrote, if our rows would spoil it."""
    with path.open("rb") as file:
        problem = None
        if isinstance(sink, Csv):
            problem = _csv_problem(file, sink)
        elif isinstance(sink, Jsonl):
            first = next((line for line in file if line.strip()), b"")
            is_torn = not first.endswith(b"\n") and first[:1] in (b"", b"{", b"\0")
            if not is_torn and parse_line(first) is None:
                problem = "it is not JSON lines"
    if problem:
        raise ValueError(
            f"{path} cannot be continued: {problem}. It was left as it is; move it away, or give "
            f"the sink another file, as in sinks=[{type(sink).__name__}('other{path.suffix}')]."
        )


def _csv_problem(file: BinaryIO, sink: Csv) -> str | None:
    try:
        size, table = extents.read_header(file, sink)
    except (UnicodeDecodeError, csv.Error):
        return "its header is not UTF-8 CSV"
    if table is not None:
        if len(table.columns) <= 1 and re.search(r"[,;\t|]|^$", "".join(table.columns)):
            return f"its header is not separated by {sink._delimiter.decode()!r}"
        for number, record in enumerate(sink._records(file), start=1):
            size += len(record)
            if len(sink._split(record)) > len(table.columns):
                return f"row {number} has more cells than the header"
    file.seek(size)
    return "it has a quote that is never closed" if b"\n" in file.read() else None


def last_totals(path: Path, progress: Callable[[], None]) -> dict[str, float]:
    """Return where each of `count()`'s running totals stands in a JSON lines file."""
    found: dict[bytes, bytes] = {}
    with path.open("rb") as file:
        while lines := file.readlines(disk.CHUNK_BYTES):
            progress()
            for line in lines:
                if b'/per_second"' in line:
                    found.update(_TOTAL.findall(line))
    return parse_line(b"{%b}" % b",".join(b'%b":%b' % pair for pair in found.items())) or {}
