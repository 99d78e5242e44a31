"""Records in, each sink's bytes out, with no I/O. The writer and its workers run the same code.

A row that breaks an encoder is set aside for that sink alone, and stops nothing.
"""

import pickle
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from operator import itemgetter
from typing import Any, Literal

from steptally.channel.records import unpack_records
from steptally.layout import PRIVATE_DIR, STEP
from steptally.sinks import Csv, Jsonl, Sink
from steptally.sinks.base import Row, is_custom
from steptally.sinks.cells import flatten
from steptally.sinks.csv import Table
from steptally.sinks.events import EventSink
from steptally.sinks.media import SerializedEvent
from steptally.writer.decoding import Decoded, Files, decode

OutputKey = tuple[int, int]  # A channel, and the index of one of its sinks.

_MAX_LATEST_VALUES = 4096


@dataclass(frozen=True)
class Job:
    records: int
    part: range
    sinks: dict[OutputKey, bytes]  # Pickled. Outputs that are left out get no chunk.
    tables: dict[OutputKey, Table]
    import_path: tuple[str, ...]
    want_latest: bool = False
    # Whose encoders not to call, because this part has killed the workers that tried.
    distrust: Literal["custom", "all"] | None = None


@dataclass
class Chunk:
    data: bytes
    table: Table | None = None
    files: Files = field(default_factory=dict)  # To be there before the rows that name them.
    complaint: str | None = None

    @property
    def size(self) -> int:
        return len(self.data) + sum(map(len, self.files.values()))


@dataclass
class Encoded:
    chunks: dict[OutputKey, Chunk] = field(default_factory=dict)
    highest_steps: dict[int, int] = field(default_factory=dict)  # Of every channel with a row.
    latest: dict[int, Row] = field(default_factory=dict)


def extend_import_path(entries: Sequence[str]) -> None:
    sys.path += [entry for entry in entries if entry not in sys.path]


@lru_cache(maxsize=1024)
def load_sink(pickled: bytes) -> Sink:
    sink: Sink = pickle.loads(pickled)
    return sink


def encode(job: Job, pieces: Sequence[Any]) -> Encoded:
    extend_import_path(job.import_path)
    batch = unpack_records(pieces, job.records)[job.part.start : job.part.stop]
    channels = decode(batch, describe_arrays=job.distrust == "all")
    encoded = Encoded()
    for channel, decoded in channels.items():
        encoded.highest_steps[channel] = max(map(itemgetter(STEP), decoded.rows))
        if job.want_latest:
            encoded.latest[channel] = _latest_values(decoded.rows)
    for key, pickled in job.sinks.items():
        if key[0] in channels:
            sink = load_sink(pickled)
            encoded.chunks[key] = _encode_for(sink, channels[key[0]], job.tables.get(key), job)
    return encoded


def _encode_for(sink: Sink, decoded: Decoded, table: Table | None, job: Job) -> Chunk:
    rows = decoded.rows
    if decoded.has_serialized:
        rows = [row for row in rows if type(row) is not SerializedEvent or row.sink == sink.name]
    chunk = Chunk(b"", table, {} if isinstance(sink, EventSink) else dict(decoded.files))
    if job.distrust == "all" or (job.distrust == "custom" and is_custom(sink)):
        _set_aside(chunk, sink, rows, "it kills the process that encodes it")
        return chunk
    try:
        chunk.data, chunk.table = _encode_rows(sink, rows, table)
    except Exception:
        good, bad, cause = [], [], ""
        for row in rows:
            try:
                _encode_rows(sink, [row], table)
                good.append(row)
            except Exception as error:
                bad.append(row)
                cause = cause or repr(error)
        try:
            chunk.data, chunk.table = _encode_rows(sink, good, table)
        except Exception as error:
            bad, cause = rows, repr(error)
        _set_aside(chunk, sink, bad, cause)
    return chunk


def _encode_rows(sink: Sink, rows: list[Row], table: Table | None) -> tuple[bytes, Table | None]:
    if not rows:
        return b"", table
    if isinstance(sink, Csv):
        return sink._encode_into(table or sink._empty_table(), rows)
    data = sink.encode(rows)
    if not isinstance(data, bytes):
        raise TypeError(f"encode() must return bytes, not {type(data).__name__}")
    return data, None


def _set_aside(chunk: Chunk, sink: Sink, rows: list[Row], cause: str) -> None:
    if not rows:
        return
    lines = Jsonl().encode(rows)
    path = f"{PRIVATE_DIR}/rejected/step_{rows[0][STEP]}_{zlib.crc32(lines):08x}.jsonl"
    chunk.files[path] = lines
    chunk.complaint = (
        f"{sink!r} could not encode {len(rows):,} row(s), the first at step {rows[0][STEP]}: "
        f"{cause[:300]}. They are set aside in {path}, and the other rows go on"
    )


def _latest_values(rows: list[Row]) -> Row:
    merged: Row = {}
    for row in rows:
        merged.update(row)
    short = [
        (key, value[:80] if isinstance(value, str) else value)
        for key, value in flatten(merged).items()
        if isinstance(value, int | float | str)
    ]
    return dict(short[:_MAX_LATEST_VALUES])
