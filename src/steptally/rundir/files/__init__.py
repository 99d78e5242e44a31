"""One class a format, which knows how its file is begun, repaired, widened and rewound.

A new format needs a sink, a class here, and a line in `_BY_SINK`.
"""

import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, BinaryIO

from steptally.formats.csv.file import CsvFile
from steptally.formats.csv.sink import Csv, csv_from_description
from steptally.formats.events.file import EventFile
from steptally.formats.events.mindspore import MindSpore
from steptally.formats.events.sink import EventSink
from steptally.formats.events.tensorboard import TensorBoard
from steptally.formats.file import LogFile
from steptally.formats.jsonl.file import JsonlFile
from steptally.formats.jsonl.sink import Jsonl
from steptally.formats.sink import Sink, Span
from steptally.rundir.context import Context
from steptally.schema.layout import Row
from steptally.util.disk import HeldPath

_BY_SINK: dict[type, type[LogFile[Any]]] = {
    Jsonl: JsonlFile,
    Csv: CsvFile,
    EventSink: EventFile,
    Sink: LogFile,
}
_KNOWN_BY_FILE_NAME = (TensorBoard(), MindSpore())


def file_class(sink: Sink) -> type[LogFile[Any]]:
    return next(_BY_SINK[base] for base in type(sink).__mro__ if base in _BY_SINK)


def log_file(path: HeldPath, sink: Sink, context: Context) -> LogFile[Any]:
    return file_class(sink)(path, sink, context)


def sink_that_wrote(name: str, description: dict[str, Any] | None, context: Context) -> Sink | None:
    """`description` is the file's entry in the manifest."""
    if description is None:
        return next((sink for sink in _KNOWN_BY_FILE_NAME if sink._wrote(name)), None)
    if description["format"] == "jsonl":
        return Jsonl(name)
    if description["format"] == "csv":
        return csv_from_description(name, description)
    known = description["class"] in context.sink_classes
    return _Stored(name, description["class"] if known else None)


class _Stored(Sink):
    """Stands for a user's sink, to scan a file that it wrote."""

    def __init__(self, name: str, class_path: str | None) -> None:
        super().__init__(name)
        self._class_path = class_path

    def encode(self, rows: Sequence[Row]) -> bytes:
        raise NotImplementedError

    def scan(self, file: BinaryIO) -> Iterator[Span]:  # type: ignore[override]
        original: Any = Sink
        with suppress(ImportError, AttributeError, ValueError):
            original = pkgutil.resolve_name(self._class_path) if self._class_path else Sink
        spans: Iterator[Span] = original.scan(file)
        return spans
