"""File formats. A sink turns rows into bytes and does no I/O; the writer owns the files."""

from steptally.sinks.base import Sink, Span
from steptally.sinks.csv import Csv
from steptally.sinks.jsonl import Jsonl
from steptally.sinks.mindspore import MindSpore
from steptally.sinks.tensorboard import TensorBoard

__all__ = ["Csv", "Jsonl", "MindSpore", "Sink", "Span", "TensorBoard"]
