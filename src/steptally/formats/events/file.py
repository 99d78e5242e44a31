"""An event file. Readers lose all that follows a torn record, so an old one is never continued."""

import posixpath
import time
from collections.abc import Iterable, Mapping
from functools import partial

from steptally import core
from steptally.formats.events.sink import EventSink
from steptally.formats.file import BlockScanner, Extent, SinkFile
from steptally.formats.survey import Ranges
from steptally.schema.layout import Row
from steptally.util.disk import HeldPath


class EventFile(SinkFile[EventSink]):
    is_continued = False
    may_shrink = False  # A live TensorBoard never recovers from a cut.

    @classmethod
    def next_name(cls, sink: EventSink, taken: Iterable[str]) -> str:
        return sink.next_file_name(taken, time.time())

    @classmethod
    def is_in_family(cls, sink: EventSink, name: str) -> bool:
        return sink.wrote(name)

    @property
    def family(self) -> str:
        return self.sink.name

    @property
    def mode(self) -> int:
        return self.sink.file_mode

    def preamble(self, config: Row | None, restart_step: int | None) -> bytes:
        return self.sink.preamble(time.time(), config, restart_step)

    def repair(self, *, foreign: bool) -> int | None:
        return self.survey().highest_step

    def end_on_whole_record(self, size: int, *, foreign: bool) -> bool:
        return False

    def block_scanner(self, first_record: bytes, wants_root: bool) -> BlockScanner:
        return partial(core.scan_events, wants_root)

    def after_mark(self, marked: Mapping[str, Extent]) -> Ranges:
        here, own_name = posixpath.split(self.path.relative)
        for directory, name in map(posixpath.split, marked):
            if directory == here and self.sink.wrote(name) and name > own_name:
                return []  # It was complete when the marked one began.
        return super().after_mark(marked)

    @property
    def name_when_aside(self) -> str:
        """Under their own names, TensorBoard and MindInsight would find them and show them."""
        return self.path.name.replace("tfevents", "tf-events").replace("summary.", "summary-")

    def media_named_in(self, copy: HeldPath) -> set[bytes]:
        return set()
