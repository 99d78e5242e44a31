"""The sinks that can be asked for by name."""

from collections.abc import Callable

from steptally.formats.csv.sink import Csv
from steptally.formats.events.mindspore import MindSpore
from steptally.formats.events.tensorboard import TensorBoard
from steptally.formats.jsonl.sink import Jsonl
from steptally.formats.sink import Sink

BY_NAME: dict[str, Callable[[], Sink]] = {
    "jsonl": Jsonl,
    "csv": Csv,
    "tensorboard": TensorBoard,
    "mindspore": MindSpore,
}


def name_of(sink: Sink) -> str | None:
    """Return the name that gives just this sink, if one does."""
    same = (name for name, make in BY_NAME.items() if _state(make()) == _state(sink))
    return next(same, None)


def _state(sink: Sink) -> object:
    return type(sink), vars(sink)
