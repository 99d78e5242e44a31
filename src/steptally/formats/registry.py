"""Every format, and the classes that write and read it. A new one is a folder and an entry here.

Classes are named as text and loaded on first use. So the writer loads no parser, and the reader
loads no code that writes files.
"""

from collections.abc import Collection
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from steptally.formats.sink import Encoder, Sink, class_path

if TYPE_CHECKING:
    from steptally.formats.file import SinkFile

_PACKAGE = "steptally.formats."


class Format(NamedTuple):
    """The classes of one format, each as "module:Class" within this package."""

    parser: str = ""
    sink: str = ""  # A format that is only read has none.
    encoder: str = "sink:Encoder"
    file: str = "file:SinkFile"


_EVENTS = Format(
    "events.parser:Events", encoder="events.sink:EventEncoder", file="events.file:EventFile"
)
# A name is what `sinks=` takes, and what the manifest calls the format.
FORMATS = {
    "jsonl": Format(
        "jsonl.parser:JsonLines",
        "jsonl.sink:Jsonl",
        "jsonl.sink:JsonlEncoder",
        "jsonl.file:JsonlFile",
    ),
    "csv": Format(
        "csv.parser:TextTable", "csv.sink:Csv", "csv.sink:CsvEncoder", "csv.file:CsvFile"
    ),
    "tensorboard": _EVENTS._replace(sink="events.tensorboard:TensorBoard"),
    "mindspore": _EVENTS._replace(sink="events.mindspore:MindSpore"),
    "events": _EVENTS,
    "json": Format("jsonl.documents:JsonDocument"),
    "wandb": Format("wandb.history:WandbHistory"),
}
_CUSTOM = Format()  # Of a sink that extends none of the others.
_NAMES = {_PACKAGE + entry.sink: name for name, entry in FORMATS.items() if entry.sink}


def parser_class(name: str) -> Any:
    return _load(FORMATS[name].parser)


def make_sink(name: str) -> Sink:
    sink: Sink = _load(FORMATS[name].sink)()
    return sink


def name_of(sink: Sink) -> str | None:
    """Return the name that gives just this sink, if one does."""
    name = _NAMES.get(class_path(type(sink)))
    return name if name and vars(make_sink(name)) == vars(sink) else None


def encoder_for(sink: Sink) -> Encoder[Any]:
    encoder_class: type[Encoder[Any]] = _load(_format_of(sink).encoder)
    return encoder_class(sink, is_built_in=class_path(type(sink)) in _NAMES)


def file_class(sink: Sink) -> "type[SinkFile[Any]]":
    found: type[SinkFile[Any]] = _load(_format_of(sink).file)
    return found


def sink_that_wrote(
    file_name: str, entry: dict[str, Any] | None, known_classes: Collection[str]
) -> Sink | None:
    """Return a sink that can scan a file of an earlier attempt, given its entry in the manifest."""
    if entry is None:
        found = (sink for sink, cls in _unlisted_sinks() if cls.is_in_family(sink, file_name))
        return next(found, None)
    cls: type[SinkFile[Any]] = _load(FORMATS.get(entry["format"], _CUSTOM).file)
    return cls.sink_from_entry(file_name, entry, known_classes)


@cache
def _unlisted_sinks() -> "list[tuple[Sink, type[SinkFile[Any]]]]":
    """Return the sinks whose files the manifest does not list, each with its file class."""
    sinks = map(make_sink, _NAMES.values())
    return [(sink, cls) for sink in sinks if not (cls := file_class(sink)).is_continued]


def _format_of(sink: Sink) -> Format:
    paths = map(class_path, type(sink).__mro__)
    return next((FORMATS[_NAMES[path]] for path in paths if path in _NAMES), _CUSTOM)


@cache
def _load(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(import_module(_PACKAGE + module), name)
