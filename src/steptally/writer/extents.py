"""Places in a log file that stay true when a CSV is rewritten with more columns.

A rewrite grows the header and pads every row alike. So a place is kept as the bytes of rows
before it, together with the number of columns that those rows had.
"""

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from steptally.sinks import Csv, Sink
from steptally.sinks.csv import Table
from steptally.writer.disk import CHUNK_BYTES

_FINGERPRINT_WINDOW = 16 << 10
_FINGERPRINT_BYTES = 96


class Extent(NamedTuple):
    body_bytes: int
    columns: int
    fingerprint: int  # Of the last bytes: tells this history from one that replaced it.


def read_header(file: BinaryIO, sink: Sink) -> tuple[int, Table | None]:
    """Return the size of a CSV's header, and its table. Other formats have neither."""
    file.seek(0)
    if isinstance(sink, Csv) and (header := next(sink._records(file), None)):
        return len(header), sink._parse_header(header)
    return 0, None


def measure(path: Path, sink: Sink, size: int | None = None) -> Extent:
    """Return the extent of the file's first `size` bytes, by default all of them."""
    with path.open("rb") as file:
        size = file.seek(0, 2) if size is None else size
        header_size, table = read_header(file, sink) if size else (0, None)
        start = file.seek(max(header_size, size - _FINGERPRINT_WINDOW))
        padding = sink._delimiter + sink._blank if isinstance(sink, Csv) else b""
        tail = file.read(size - start).translate(None, padding)[-_FINGERPRINT_BYTES:]
    return Extent(size - header_size, len(table.columns) if table else 0, zlib.crc32(tail))


def locate(path: Path, sink: Sink, body_bytes: int, columns: int) -> int | None:
    """Return the offset at which that place now lies, or None if the file does not reach it."""
    if not body_bytes and not columns:
        return 0
    if not path.exists():
        return None
    with path.open("rb") as file:
        offset, table = read_header(file, sink)
        padding = (len(table.columns) if table else 0) - columns
        if padding == 0:
            return offset + body_bytes if offset + body_bytes <= file.seek(0, 2) else None
        if padding > 0 and isinstance(sink, Csv):
            records = sink._records(file)
            while body_bytes > 0 and (record := next(records, None)):
                offset += len(record)
                body_bytes -= len(record) - padding * len(sink._delimiter + sink._blank)
        return offset if padding > 0 and body_bytes == 0 else None


def widened(file: BinaryIO, sink: Csv, new_columns: tuple[str, ...], size: int) -> Iterator[bytes]:
    """Yield the first `size` bytes of a CSV with `new_columns` added: the header, then the rest."""
    header = next(sink._records(file))
    names = header.removesuffix(b"\n").removesuffix(b"\r")
    yield names + sink._delimiter + sink._header_cells(new_columns) + header[len(names) :]

    padding = (sink._delimiter + sink._blank) * len(new_columns)
    in_quotes = False
    while block := file.read(min(CHUNK_BYTES, size - file.tell())):
        pieces = (block + file.readline(size - file.tell())).split(sink._quote)
        for index in range(in_quotes, len(pieces), 2):
            padded = pieces[index].replace(b"\n", padding + b"\n")
            pieces[index] = padded.replace(b"\r" + padding + b"\n", padding + b"\r\n")
        in_quotes ^= len(pieces) % 2 == 0
        yield sink._quote.join(pieces)
