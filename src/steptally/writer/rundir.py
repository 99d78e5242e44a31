"""All the directories of one run, from its open to its close. The methods block."""

import copy
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from steptally.errors import ReadError
from steptally.layout import MANIFEST
from steptally.link.protocol import RunOptions
from steptally.manifest import read_manifest
from steptally.paths import check_relative_path
from steptally.sinks import Sink
from steptally.sinks.base import Row
from steptally.sinks.events import EventSink
from steptally.writer import extents
from steptally.writer.config import save_config
from steptally.writer.directory import Context, Directory
from steptally.writer.rewind import finish_rewind, rewind

# For each directory and sink name: the file's name, and how far it reaches.
Reach = dict[tuple[str, str], tuple[str, extents.Extent]]


class RunDirectory:
    def __init__(self, options: RunOptions, context: Context) -> None:
        self.root = Directory(Path(os.fsdecode(options.path)), options.kind, context)
        self.directories = {"": self.root}
        self.reach_at_open: Reach = {}
        self._options = options
        self.context = context
        self._config: Row | None = None

    def open(self, sinks: Sequence[Sink]) -> dict[str, Any]:
        """Repair and rewind the run. Return what the caller needs to know of it."""
        self._acquire()
        if finish_rewind(self.root.path):
            self._after_rewind(list(self.directories.values()))
        self.root.adopt(sinks)
        for directory in self.directories.values():
            directory.inspect()
        if (target := self._options.resume) is not None:
            self._after_rewind(rewind(self.directories, target, self.context.progress))
            if self.root.restart_step is None and isinstance(target, int):
                self.root.restart_step = target  # For event files that another tool wrote.
        self._finish_opening()
        found = self.directories.items()
        return {
            "id": self.root.manifest.id,
            "highest_steps": {name: directory.highest_step for name, directory in found},
            "totals": {name: directory.totals for name, directory in found},
            "taken_names": self._taken_names(),
        }

    def reopen(self) -> None:
        """Take over from a writer that died: the ledger, not the files, says what is written."""
        self._acquire()
        self._finish_opening()
        for directory in self.directories.values():
            for path in directory.media_files():
                directory.remember(path)

    def directory(self, name: str) -> Directory:
        """Return the root's or a stream's directory, with no I/O."""
        if name not in self.directories:
            self.directories[name] = Directory(self.root.path / name, "stream", self.context)
        return self.directories[name]

    def choose_file(self, name: str, sink: Sink) -> tuple[str, tuple[int, int]]:
        """Return the file for a sink in the directory `name`, and the place to go on from."""
        directory = self.directories[name]
        if name:
            is_new = not directory.path.exists()
            # First: a rewind must find every stream that has rows.
            self.root.list_streams(filter(None, list(self.directories)))
            directory.acquire(0)
            directory.is_inspected |= is_new
        directory.record_in_use()
        if isinstance(sink, EventSink):
            return sink._next_file_name(os.listdir(directory.path), time.time()), (0, 0)
        sink = self._adopt_or_rename(directory, sink)
        path = directory.path / sink.name
        return sink.name, extents.measure(path, sink)[:2] if path.exists() else (0, 0)

    def _adopt_or_rename(self, directory: Directory, sink: Sink) -> Sink:
        """A stream's rows are accepted before its files are seen, so they must go somewhere."""
        sink, wanted, problem = copy.copy(sink), Path(sink.name), ""
        for number in count(1):
            try:
                directory.adopt([sink])
                break
            except ValueError as error:
                problem = problem or str(error)
                sink.name = f"{wanted.stem[:12]}.{number}{wanted.suffix[:6]}"
        if problem:
            self.context.warn(f"{problem} Until then, its new rows go to {sink.name}.")
        return sink

    def preamble(self, name: str, sink: Sink) -> bytes:
        if isinstance(sink, EventSink):
            config = None if name else self._config
            return sink._preamble(time.time(), config, self.directories[name].restart_step)
        return sink.header()

    def close(self, totals: dict[str, dict[str, float]] | None) -> None:
        """Release the run. The caller's `totals` come with a clean close."""
        for name, directory in reversed(self.directories.items()):
            if totals is not None:
                with suppress(OSError):  # It only saves the next open a scan.
                    directory.record_clean_close(totals.get(name, {}))
            directory.release()

    def _acquire(self) -> None:
        is_new = not (self.root.path / MANIFEST).exists()
        self.root.acquire(self._options.stall_timeout_s)
        if is_new:  # Or it was deleted, and the list of streams with it.
            self.root.list_streams(_find_streams(self.root.path))
        for name in self.root.manifest.streams:
            if (self.root.path / check_relative_path(name, "the stream")).is_dir():
                self.directory(name).acquire(self._options.stall_timeout_s)

    def _after_rewind(self, changed: list[Directory]) -> None:
        for directory in changed:
            directory.manifest = read_manifest(directory.path) or directory.manifest
            directory.inspect()
            highest = directory.highest_step
            directory.restart_step = 0 if highest is None else highest + 1

    def _finish_opening(self) -> None:
        if self._options.config is not None:
            self._config = save_config(self.root.path, self._options.config, self.context.warn)
        for name, directory in self.directories.items():
            for sink_name, reach in directory.survey().items():
                self.reach_at_open[name, sink_name] = reach

    def _taken_names(self) -> list[str]:
        """Return the files and other runs here, which a stream or a media key cannot be named."""
        with os.scandir(self.root.path) as entries:
            return [
                entry.name
                for entry in entries
                if entry.name not in self.directories
                and (not entry.is_dir() or _is_other_run(Path(entry)))
            ]


def _find_streams(directory: Path, prefix: str = "") -> Iterator[str]:
    for path in sorted(directory.glob(f"*/{MANIFEST}")):
        if not _is_other_run(stream := path.parents[1]):
            yield prefix + stream.name
            yield from _find_streams(stream, f"{prefix}{stream.name}/")


def _is_other_run(path: Path) -> bool:
    try:
        manifest = read_manifest(path)
    except (OSError, ReadError):
        return True
    return manifest is not None and manifest.kind != "stream"
