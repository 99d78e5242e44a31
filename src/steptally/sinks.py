"""File formats. A sink turns rows into bytes and does no I/O; the writer owns the files."""

from steptally.formats.csv.sink import Csv
from steptally.formats.events.mindspore import MindSpore
from steptally.formats.events.tensorboard import TensorBoard
from steptally.formats.jsonl.sink import Jsonl
from steptally.formats.sink import Sink, Span

__all__ = ["Csv", "Jsonl", "MindSpore", "Sink", "Span", "TensorBoard"]
