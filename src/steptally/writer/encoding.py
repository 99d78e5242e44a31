"""Records in, each sink's bytes out, with no I/O. The writer and its workers run the same code.

A row that breaks an encoder is set aside for that sink alone, and stops nothing.
"""

import pickle
import sys
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

from steptally.formats.jsonl.sink import Jsonl
from steptally.formats.registry import encoder_for, make_sink
from steptally.formats.sink import Encoder, FileState, Sink, is_custom
from steptally.formats.spelling import flatten
from steptally.schema.layout import PRIVATE_DIR, STEP, Row
from steptally.writer.decoding import Decoded, RowsDigest, decode, decode_some
from steptally.writer.media import Files, KeyUsage

OutputKey = tuple[int, int]  # A stream, and the index of one of its sinks.

_MAX_LATEST_VALUES = 4096


@dataclass(slots=True)
class Job:
    """What to encode a batch for. `part` is the range of its `rows` to take: usually all."""

    rows: int
    part: range
    sinks: dict[OutputKey, bytes | str]  # Outputs that are left out get no chunk.
    states: dict[OutputKey, FileState]
    import_path: tuple[str, ...]
    want_latest: bool = False
    # These sinks are skipped, because this part has killed the workers that tried them.
    distrust: Literal["custom", "all"] | None = None
    read_streams: tuple[int, ...] = ()  # Their digests have the rows.


@dataclass(slots=True)
class Chunk:
    """One output's share of an encoded batch."""

    data: bytes | bytearray
    state: FileState = None  # The state that the file must have to take `data`.
    files: Files = field(default_factory=dict)  # To be there before the rows that name them.
    complaint: str | None = None

    @property
    def size(self) -> int:
        return len(self.data) + (sum(map(len, self.files.values())) if self.files else 0)


@dataclass(slots=True)
class Encoded:
    chunks: dict[OutputKey, Chunk] = field(default_factory=dict)
    digests: dict[int, RowsDigest] = field(default_factory=dict)  # Of every stream with a row.
    usages: dict[int, KeyUsage] = field(default_factory=dict)
    latest: dict[int, Row] = field(default_factory=dict)


def extend_import_path(entries: Sequence[str]) -> None:
    sys.path += [entry for entry in entries if entry not in sys.path]


@lru_cache(maxsize=1024)
def load_encoder(source: bytes | str) -> Encoder[Any]:
    """Return the encoder for a sink that is given by its name, or as a pickle."""
    return encoder_for(make_sink(source) if isinstance(source, str) else pickle.loads(source))


def encode(job: Job, pieces: Sequence[Any]) -> Encoded:
    data = pieces[0] if len(pieces) == 1 else b"".join(pieces)
    if len(job.part) == job.rows and not job.distrust:
        streams = decode(data)
    else:
        streams = decode_some(data, job.part, arrays_aside=job.distrust == "all")
    encoded = Encoded()
    for stream, decoded in streams.items():
        encoded.digests[stream], encoded.usages[stream] = decoded.digest(), decoded.usage
        if stream in job.read_streams:
            encoded.digests[stream] = encoded.digests[stream]._replace(rows=decoded.rows)
        if job.want_latest:
            encoded.latest[stream] = _latest_values(decoded.outlines())
    for key, source in job.sinks.items():
        if key[0] in streams:
            encoder = load_encoder(source)
            encoded.chunks[key] = _encode_for(encoder, streams[key[0]], job.states.get(key), job)
    return encoded


def join(job: Job, first: Encoded, rest: Encoded) -> Encoded:
    """Put together two parts of a batch. `rest` was encoded for the states that `first` left."""
    for stream, digest in rest.digests.items():
        earlier = first.digests.get(stream)
        first.digests[stream] = earlier.joined(digest) if earlier else digest
        first.usages[stream] = first.usages.get(stream, KeyUsage()) | rest.usages[stream]
    for stream, values in rest.latest.items():
        first.latest[stream] = first.latest.get(stream, {}) | values
    for key, later in rest.chunks.items():
        chunk = first.chunks.setdefault(key, Chunk(b""))
        encoder = load_encoder(job.sinks[key])
        chunk.data = encoder.join(bytes(chunk.data), chunk.state, bytes(later.data), later.state)
        chunk.state = later.state or chunk.state
        chunk.complaint = chunk.complaint or later.complaint
        chunk.files |= later.files
    return first


def _encode_for(encoder: Encoder[Any], decoded: Decoded, state: FileState, job: Job) -> Chunk:
    sink = encoder.sink
    chunk = Chunk(b"", state, {} if encoder.has_media_inside else dict(decoded.files))
    if job.distrust == "all" or (job.distrust == "custom" and is_custom(sink)):
        rows = encoder.own_rows(decoded.rows)
        chunk.files |= decoded.files
        _set_aside(chunk, sink, rows, "it kills the process that encodes it")
        return chunk
    try:
        natively = encoder.is_native(state) and encoder.encode_natively(decoded.segments, state)
        chunk.data, chunk.state = natively or encoder.encode(decoded.rows, state)
    except MemoryError:
        raise
    except Exception:
        rows = encoder.own_rows(decoded.rows)
        good, bad, cause = [], [], ""
        for row in rows:
            try:
                encoder.encode([row], state)
                good.append(row)
            except Exception as error:
                bad.append(row)
                cause = cause or repr(error)
        try:
            chunk.data, chunk.state = encoder.encode(good, state)
        except Exception as error:
            bad, cause = rows, repr(error)
        _set_aside(chunk, sink, bad, cause)
    return chunk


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


def _latest_values(rows: Iterable[Row]) -> Row:
    merged: Row = {}
    for row in rows:
        merged.update(row)
    short = [
        (key, value[:80] if isinstance(value, str) else value)
        for key, value in flatten(merged).items()
        if isinstance(value, int | float | str)
    ]
    return dict(short[:_MAX_LATEST_VALUES])
