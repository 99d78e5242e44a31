"""Sinks that write other tools' files. The writer imports this module, so it imports no tool.

Each row holds the tool's own record under `RECORD`, and only that reaches the file.
"""

import csv
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from steptally.formats.csv.sink import Csv
from steptally.formats.csv.syntax import Header, json_text
from steptally.formats.jsonl.sink import Jsonl, parse_line
from steptally.formats.sink import Span, whole_number
from steptally.schema.layout import Row

RECORD = "record"
TUNE_STEP = "training_iteration"  # In Tune's files, `iter` is a metric like any other.


class TuneJsonl(Jsonl):
    """NaN and infinities are spelled out, as Ray's readers expect."""

    def encode(self, rows: Sequence[Row]) -> bytes:
        return b"".join([json_text(row[RECORD]) + b"\n" for row in rows])

    @classmethod
    def scan(cls, file: BinaryIO) -> Iterator[Span]:
        for line in file:
            if line.endswith(b"\n"):
                yield Span(len(line), whole_number((parse_line(line) or {}).get(TUNE_STEP)))


class RecordCsv(Csv):
    def __init__(self, name: str, dialect: str | csv.Dialect | type[csv.Dialect] = "excel") -> None:
        # The tools' own readers would keep the escape as part of the text.
        super().__init__(name, dialect, escape_formulas=False)

    def _encode_into(self, table: Header, rows: Sequence[Row]) -> tuple[bytes, Header]:
        return super()._encode_into(table, [row[RECORD] for row in rows])


class TuneCsv(RecordCsv):
    _step_keys = (TUNE_STEP,)


class DrytorchCsv(RecordCsv):
    _step_keys = ("Epoch",)
    _blank = _nan = b"nan"  # drytorch reads every metric cell as a float.
