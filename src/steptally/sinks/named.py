"""The sinks that can be asked for by name."""

from collections.abc import Callable

from steptally.sinks.base import Sink
from steptally.sinks.csv import Csv
from steptally.sinks.jsonl import Jsonl
from steptally.sinks.mindspore import MindSpore
from steptally.sinks.tensorboard import TensorBoard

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
