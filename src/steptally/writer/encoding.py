"""Records in, each sink's bytes out, with no I/O. The writer and its workers run the same code.

A row that breaks an encoder is set aside for that sink alone, and stops nothing.
"""

import pickle
import sys
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from typing import Any, Literal

from steptally import core
from steptally.formats.csv.sink import Csv
from steptally.formats.events.mindspore import MindSpore
from steptally.formats.events.tensorboard import TensorBoard
from steptally.formats.jsonl.sink import Jsonl
from steptally.formats.media.values import SerializedEvent
from steptally.formats.registry import BY_NAME
from steptally.formats.sink import Sink, Table, is_custom
from steptally.formats.spelling import flatten
from steptally.schema.layout import PRIVATE_DIR, STEP, Row
from steptally.writer.decoding import Decoded, Digest, Part, decode, decode_some
from steptally.writer.media import Files, Usage

OutputKey = tuple[int, int]  # A stream, and the index of one of its sinks.

_NATIVE = (Jsonl, Csv, TensorBoard, MindSpore) if core.COMPILED else ()
_MAX_LATEST_VALUES = 4096


@dataclass(slots=True)
class Job:
    rows: int
    part: range
    sinks: dict[OutputKey, bytes | str]  # Outputs that are left out get no chunk.
    tables: dict[OutputKey, Table]
    import_path: tuple[str, ...]
    want_latest: bool = False
    # Whose encoders not to call, because this part has killed the workers that tried.
    distrust: Literal["custom", "all"] | None = None
    _jsonl_streams: set[int] | None = field(default=None, init=False)  # Only arrays need it.

    def is_only_jsonl(self, stream: int) -> bool:
        if self._jsonl_streams is None:
            others = {k[0] for k, sink in self.sinks.items() if type(load_sink(sink)) is not Jsonl}
            self._jsonl_streams = {key[0] for key in self.sinks} - others
        return stream in self._jsonl_streams


@dataclass(slots=True)
class Chunk:
    data: bytes | bytearray
    table: Table | None = None
    files: Files = field(default_factory=dict)  # To be there before the rows that name them.
    complaint: str | None = None

    @property
    def size(self) -> int:
        return len(self.data) + (sum(map(len, self.files.values())) if self.files else 0)


@dataclass(slots=True)
class Encoded:
    chunks: dict[OutputKey, Chunk] = field(default_factory=dict)
    digests: dict[int, Digest] = field(default_factory=dict)  # Of every stream with a row.
    usages: dict[int, Usage] = field(default_factory=dict)
    latest: dict[int, Row] = field(default_factory=dict)
    listed_bytes: int = 0


def extend_import_path(entries: Sequence[str]) -> None:
    sys.path += [entry for entry in entries if entry not in sys.path]


@lru_cache(maxsize=1024)
def load_sink(source: bytes | str) -> Sink:
    sink: Sink = BY_NAME[source]() if isinstance(source, str) else pickle.loads(source)
    return sink


def is_native(sink: Sink, table: Table | None) -> bool:
    """Say whether the C can encode for this sink. A subclass may have its own `encode`."""
    return type(sink) in _NATIVE and sink._suits_the_core(table)


def encode(job: Job, pieces: Sequence[Any]) -> Encoded:
    data = pieces[0] if len(pieces) == 1 else b"".join(pieces)
    if len(job.part) == job.rows and not job.distrust:
        streams = decode(data, job.is_only_jsonl)
    else:
        streams = decode_some(data, job.part, arrays_aside=job.distrust == "all")
    encoded = Encoded()
    for stream, decoded in streams.items():
        encoded.digests[stream], encoded.usages[stream] = decoded.digest(), decoded.usage
        encoded.listed_bytes += decoded.listed_bytes
        if job.want_latest:
            encoded.latest[stream] = _latest_values(decoded.rows)
    for key, source in job.sinks.items():
        if key[0] in streams:
            sink = load_sink(source)
            encoded.chunks[key] = _encode_for(sink, streams[key[0]], job.tables.get(key), job)
    return encoded


def join(job: Job, first: Encoded, rest: Encoded) -> Encoded:
    """Put together two parts of a batch. `rest` was encoded for the tables that `first` left."""
    for stream, digest in rest.digests.items():
        first.digests[stream] = first.digests.get(stream, digest).joined(digest)
        first.usages[stream] = first.usages.get(stream, Usage()) | rest.usages[stream]
    for stream, values in rest.latest.items():
        first.latest[stream] = first.latest.get(stream, {}) | values
    for key, later in rest.chunks.items():
        chunk = first.chunks.setdefault(key, Chunk(b""))
        sink = load_sink(job.sinks[key])
        chunk.data = sink._joined(bytes(chunk.data), chunk.table, bytes(later.data), later.table)
        chunk.table, chunk.complaint = (
            later.table or chunk.table,
            chunk.complaint or later.complaint,
        )
        chunk.files |= later.files
    return first


def _encode_for(sink: Sink, decoded: Decoded, table: Table | None, job: Job) -> Chunk:
    chunk = Chunk(b"", table, {} if sink._has_media_inside else dict(decoded.files))
    if job.distrust == "all" or (job.distrust == "custom" and is_custom(sink)):
        rows = _meant_for(sink, decoded.rows)
        chunk.files |= decoded.files
        _set_aside(chunk, sink, rows, "it kills the process that encodes it")
        return chunk
    try:
        natively = is_native(sink, table) and _encode_parts(sink, decoded.parts, table)
        chunk.data, chunk.table = natively or _encode_rows(sink, decoded.rows, table)
    except MemoryError:
        raise
    except Exception:
        rows = _meant_for(sink, decoded.rows)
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


def _encode_parts(
    sink: Any, parts: list[Part], table: Table | None
) -> tuple[bytes | bytearray, Table | None] | None:
    """Let the C encode the parts that it has parsed. Return None if a CSV's columns run out."""
    if sink._has_columns:
        try:
            table = sink._table_with(table, chain.from_iterable(_flat_keys(sink, p) for p in parts))
        except KeyError:
            return None
    encoded = []
    for part in parts:
        if isinstance(part, list):
            encoded.append(_encode_rows(sink, part, table)[0])
        else:
            encoded.append(sink._encode_parsed(part, table))
    return encoded[0] if len(encoded) == 1 else b"".join(encoded), table


def _flat_keys(sink: Sink, part: Part) -> Iterable[str]:
    if isinstance(part, list):
        return chain.from_iterable(map(flatten, _meant_for(sink, part)))
    return part.flat_keys()


def _meant_for(sink: Sink, rows: list[Row]) -> list[Row]:
    return [row for row in rows if type(row) is not SerializedEvent or row.sink == sink.name]


def _encode_rows(sink: Sink, rows: list[Row], table: Table | None) -> tuple[bytes, Table | None]:
    if not (rows := _meant_for(sink, rows)):
        return b"", table
    data, table = sink._encode_batch(rows, table)
    if not isinstance(data, bytes):
        raise TypeError(f"encode() must return bytes, not {type(data).__name__}")
    return data, table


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
