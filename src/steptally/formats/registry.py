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
    option: str = ""  # Where formats share a sink's class: the keyword that chooses this one.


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
    "jsonl.zst": Format(
        "compressed.parser:CompressedLines",  # It reads gzip too.
        "jsonl.sink:Jsonl",
        "compressed.sink:ZstdEncoder",
        "compressed.file:ZstdFile",
        option="compress",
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
_SINK_CLASSES = {name: _PACKAGE + entry.sink for name, entry in FORMATS.items() if entry.sink}


def parser_class(name: str) -> Any:
    return _load(FORMATS[name].parser)


def make_sink(name: str) -> Sink:
    entry = FORMATS[name]
    sink: Sink = _load(entry.sink)(**({entry.option: True} if entry.option else {}))
    return sink


def name_of(sink: Sink) -> str | None:
    """Return the name that gives just this sink, if one does."""
    name = _name_for(type(sink), sink)
    return name if name and vars(make_sink(name)) == vars(sink) else None


def encoder_for(sink: Sink) -> Encoder[Any]:
    encoder_class: type[Encoder[Any]] = _load(_format_of(sink).encoder)
    return encoder_class(sink, is_built_in=bool(_name_for(type(sink), sink)))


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
    # An option does not change that, and its format may be slow to load.
    sinks = [make_sink(name) for name in _SINK_CLASSES if not FORMATS[name].option]
    return [(sink, cls) for sink in sinks if not (cls := file_class(sink)).is_continued]


def _format_of(sink: Sink) -> Format:
    names = (_name_for(cls, sink) for cls in type(sink).__mro__)
    return next((FORMATS[name] for name in names if name), _CUSTOM)


def _name_for(cls: type, sink: Sink) -> str | None:
    """Return the format that a built-in class writes, given the sink's options."""
    path = class_path(cls)
    names = [name for name, own in _SINK_CLASSES.items() if own == path]
    chosen = [name for name in names if getattr(sink, FORMATS[name].option, False)]
    return next(iter(chosen or names), None)


@cache
def _load(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(import_module(_PACKAGE + module), name)
