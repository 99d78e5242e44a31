"""All the directories of one run, from its open to its close."""

import copy
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import PurePath
from typing import Any

from steptally.errors import ReadError, ResumeError, SteptallyError
from steptally.formats.file import Context, Extent, SinkFile, rows_are_gone
from steptally.formats.jsonl.sink import replay
from steptally.formats.registry import file_class
from steptally.formats.sink import Sink
from steptally.rundir.by_step import StepCut
from steptally.rundir.config import describe_conflict, retire_config, save_config
from steptally.rundir.directory import Directory
from steptally.rundir.rewind import FindAbandoned, finish_rewind, rewind
from steptally.schema import journal
from steptally.schema.layout import (
    BUILT_IN_SINKS,
    CHANGES_FILE,
    CONFIG,
    INTERNAL_STREAMS,
    JOURNAL_STREAM,
    MANIFEST,
    PRIVATE_DIR,
    SUMMARY_STREAM,
    Kind,
    Row,
)
from steptally.schema.manifest import Manifest, read_manifest
from steptally.schema.paths import check_relative_path
from steptally.schema.pulse import read_pulse
from steptally.util.disk import Anchor, HeldPath
from steptally.util.json_text import lines_of

# For each directory and family of files: the newest one's path in the run, and its extent.
Extents = dict[tuple[str, str], tuple[str, Extent]]

_MAX_UNSYNCED_PATHS = 4096


class RunDirectory:
    """Opens, repairs, rewinds and closes a run's directories together, and chooses their files."""

    def __init__(
        self, anchor: Anchor, kind: Kind, config: Row | None, timeout_s: float, context: Context
    ) -> None:
        def on_remade() -> None:
            context.on_remade()
            with suppress(OSError):
                self._save_config()

        self.context = replace(context, on_remade=on_remade)
        self.root = Directory(anchor.top, kind, self.context)
        self.directories = {"": self.root}
        self.extents_at_open: Extents = {}
        self.on_stored: Callable[[str], None] = lambda path: None  # Hears of new files.
        self._given_config = self._config = config
        self._timeout_s = timeout_s

    def open(self, sinks: Sequence[Sink], resume: int | Mapping[str, Any] | None) -> dict[str, Any]:
        """Repair the run, and rewind it to a step or a mark. Return what the caller must know.

        With `True` or None it goes on at the end, but with None only if the config is the run's.
        """
        mark = resume if isinstance(resume, Mapping) else None
        if mark:  # A directory that has a manifest keeps it.
            self.root.manifest.continues = mark["run"]
        self.root.expect(sinks)
        self._secure()
        rewound = list(self.directories.values()) if finish_rewind(self.root.path) else []
        self._read_manifests(rewound)
        if resume is None:
            self._refuse_another_config()
        self.root.adopt(sinks)
        missing_steps = None
        lacks_marked_rows = bool(mark and mark["run"] != self.root.manifest.id)
        if type(resume) is int:
            changed, missing_steps = self._rewind_to_step(resume)
            rewound += changed
            self.root.restart_step = resume  # For event files that another tool wrote.
        elif mark:  # Any row here came after a mark whose own rows are elsewhere.
            rewound += self._rewind_to_mark({"files": {}} if lacks_marked_rows else mark)
        else:
            self._inspect({})
        for directory in rewound:
            highest = directory.highest_step
            directory.restart_step = 0 if highest is None else highest + 1
        had_config = (self.root.path / CONFIG).exists()
        if self._given_config is not None and had_config and not self._may_have_rows():
            events = [log for log in self.root.logs() if not log.is_continued]
            retire_config(self.root.path, self._given_config, events)
        self._finish_open()
        found = self.directories.items()
        return {
            "id": self.root.manifest.id,
            "highest_steps": {name: directory.highest_step for name, directory in found},
            "totals": {name: directory.totals for name, directory in found},
            "taken_names": self._taken_names(),
            "summary": replay(self._lines_of(SUMMARY_STREAM)),
            "journal": journal.replay(self._lines_of(JOURNAL_STREAM)),
            "lacks_marked_rows": lacks_marked_rows,
            "missing_steps": missing_steps,
        }

    def reopen(self, run_id: str) -> None:
        """Take over from a writer that died: the ledger, not the files, says what is written."""
        self.root.manifest.id, self.root.is_known = run_id, True
        self._secure()
        self._finish_open()
        for directory in self.directories.values():
            if directory.is_secure():
                directory.distrust_disk()

    def check_config(self) -> None:
        """Refuse another config already before the open, if the run plainly has rows."""
        top, config = self.root.path, self._given_config
        pulse = read_pulse(top)
        has_rows = (top / BUILT_IN_SINKS["jsonl"]).size() or (pulse and pulse.step is not None)
        if config is not None and has_rows:
            self._refuse_changes(describe_conflict(top, config))

    def record_clean_close(self, totals: dict[str, dict[str, float]]) -> None:
        for name, directory in reversed(self.directories.items()):
            if directory.is_known:
                with suppress(OSError, SteptallyError):  # It only saves the next open a scan.
                    if directory.is_secure():
                        directory.record_clean_close(totals.get(name, {}))

    def release(self) -> None:
        for directory in reversed(self.directories.values()):
            directory.release()

    def directory(self, name: str) -> Directory:
        """Return the root's or a stream's directory, with no I/O."""
        if name not in self.directories:
            new = Directory(self.root.path / name, "stream", self.context, self.root)
            self.directories.setdefault(name, new)
        return self.directories[name]

    def highest_steps(self) -> dict[str, int | None]:
        return {name: d.highest_step for name, d in self.directories.items() if d.is_inspected}

    def marked_files(self, extents: Extents) -> dict[str, list[int]]:
        """Return a mark's files. Those that this attempt has not written may have been deleted.

        A mark names no deleted file: a rewind keeps the event files that sort before the marked
        one, and only a name that is there makes later files sort after it.
        """
        files = {}
        for (directory, family), marked in extents.items():
            name, extent = marked
            is_unwritten = marked is self.extents_at_open.get((directory, family))
            if not is_unwritten or (self.root.path / name).exists():
                files[name] = list(extent)
            elif log := self._newest_before(name, self.directories[directory], family):
                files[log.path.relative] = list(log.measure(log.path.size()))
        return files

    def secure(self, name: str) -> Directory:
        """Return a directory once it is sure to be ours, and listed: a rewind must find it."""
        directory = self.directories[name]
        if not directory.is_known:
            self.root.secure()
            self.root.list_streams(filter(None, list(self.directories)))
            directory.is_inspected |= not directory.path.exists()
        directory.secure()
        directory.record_in_use()
        return directory

    def choose_file(
        self, name: str, sink: Sink, unfit: tuple[str, str] | None = None
    ) -> SinkFile[Any]:
        """Return the file for a sink. `unfit` is a file that will not do, and the reason."""
        directory, cls = self.directories[name], file_class(sink)
        if not cls.is_continued:
            at_open, _ = self.extents_at_open.get((name, sink.name), ("", ()))
            taken = [*directory.path.names(), PurePath(at_open).name, *(unfit or ())[:1]]
            return directory.log(cls.next_name(sink, taken), sink)
        # A stream's rows are accepted before its files are seen, so they must go somewhere.
        (avoided, problem), wanted, sink = unfit or ("", ""), PurePath(sink.name), copy.copy(sink)
        for number in count(1):
            try:
                if sink.name != avoided:
                    directory.adopt([sink])
                    break
            except ValueError as error:
                problem = problem or str(error)
            sink.name = f"{wanted.stem[:8].rstrip('.')}.{number}{wanted.suffix[:6]}"
        if problem:
            self.context.warn(f"{problem} Until then, its new rows go to {sink.name}.")
        if not directory.is_whole(log := directory.log(sink.name, sink)):
            log.repair(foreign=False)
        return log

    def preamble(self, name: str, log: SinkFile[Any], *, is_first: bool) -> bytes:
        restart_step = self.directories[name].restart_step if is_first else None
        return log.preamble(None if name else self._config, restart_step)

    def store(self, name: str, files: Mapping[str, bytes]) -> None:
        directory = self.secure(name)
        with directory.storing:
            for file_name, content in files.items():
                path = _store(directory.path, file_name, content, self.context)
                directory.unsynced.add(path)
                self.on_stored(path.relative)
        if len(directory.unsynced) > _MAX_UNSYNCED_PATHS:
            directory.unsynced.sync()

    def _newest_before(self, name: str, directory: Directory, family: str) -> SinkFile[Any] | None:
        logs = reversed(directory.logs()) if directory.is_secure() else ()
        return next(
            (log for log in logs if log.family == family and log.path.relative < name), None
        )

    def _save_config(self) -> None:
        if self._given_config is not None:
            self._config = save_config(self.root.path, self._given_config, self.context.warn)

    def _refuse_another_config(self) -> None:
        config = self._given_config
        if config is not None and (changes := describe_conflict(self.root.path, config)):
            self._inspect({})
            if self._may_have_rows():
                self._refuse_changes(changes)

    def _refuse_changes(self, changes: str) -> None:
        if changes:
            raise ResumeError(
                f"{self.root.path} has the rows of a run with another config: {changes}. "
                "Nothing was changed. To go on at its end, pass resume=True; to go back, pass "
                "resume= a mark or a step, where 0 starts over; or use another directory."
            )

    def _secure(self) -> None:
        is_new = not (self.root.path / MANIFEST).exists()
        self.root.secure(self._timeout_s)
        if is_new:  # Or it was deleted, and the list of streams with it.
            self.root.list_streams(_find_streams(self.root.path))
        for name in self.root.manifest.streams:
            path = self.root.path / check_relative_path(name, "the stream")
            if path.is_dir() and not _is_run(read_manifest(path)):
                self.directory(name).secure(self._timeout_s)

    def _rewind_to_step(self, step: int) -> tuple[list[Directory], list[int] | None]:
        """Return the directories that changed, and the first and last step that the run lacks."""
        cut = StepCut(self.directories, step)
        cut.refuse_if_unclear()
        cut.repair()
        missing_steps = cut.missing_steps()
        rewound = self._rewind(cut.abandoned)
        for directory in self.directories.values():
            directory.inspect(cut.highest_kept)
        return rewound, missing_steps

    def _rewind_to_mark(self, mark: Mapping[str, Any]) -> list[Directory]:
        """Return the directories that changed. Marked rows are whole, so they are not read."""
        files, highest_steps = mark["files"], mark.get("highest", {})
        without_rows = {name for name, step in highest_steps.items() if step is None}
        for name, (size, *_) in files.items():
            had_rows = size and posixpath.dirname(name) not in without_rows
            if had_rows and not (self.root.path / name).exists():
                raise rows_are_gone(self.root.path / name)
        rewound = self._rewind(lambda log: log.after_mark(files))
        self._inspect(highest_steps)
        return rewound

    def _rewind(self, find_abandoned: FindAbandoned) -> list[Directory]:
        for directory in self.directories.values():
            if directory.manifest.closed is None:  # Or what a dead writer cut off could return.
                for path in [*(log.path for log in directory.logs()), directory.path]:
                    path.sync()
                self.context.progress()
        rewound = rewind(self.directories, find_abandoned)
        self._read_manifests(rewound)
        return rewound

    def _read_manifests(self, directories: list[Directory]) -> None:
        for directory in directories:
            directory.manifest = read_manifest(directory.path) or directory.manifest

    def _inspect(self, known_highest_steps: Mapping[str, int | None]) -> None:
        for name, directory in self.directories.items():
            if name in known_highest_steps:
                directory.highest_step, directory.is_inspected = known_highest_steps[name], True
            else:
                directory.inspect()

    def _finish_open(self) -> None:
        self._save_config()
        for name, directory in list(self.directories.items()):
            newest = {log.family: log for log in directory.logs()} if directory.is_secure() else {}
            for family, log in newest.items():
                if found := log.path.stat():
                    extent = log.measure(found.st_size)
                    self.extents_at_open[name, family] = log.path.relative, extent
                    if directory.is_inspected:
                        directory.note_whole(log.path.name, found.st_ino, found.st_size)

    def _may_have_rows(self) -> bool:
        """Say whether the run has, or may have, any rows. Those of its summary count."""
        return any(
            directory.highest_step is not None
            or any(log.may_hide_rows() for log in directory.logs())
            for name, directory in self.directories.items()
            if name == SUMMARY_STREAM or name not in INTERNAL_STREAMS
        )

    def _lines_of(self, hidden_stream: str) -> Iterator[bytes]:
        path = self.root.path / hidden_stream / CHANGES_FILE
        if hidden_stream in self.directories and path.exists():
            with path.reader() as file:
                for line in lines_of(file):
                    self.context.progress()
                    yield line

    def _taken_names(self) -> list[str]:
        """Return the files and other runs here, which a stream or a media key cannot be named."""
        top = self.root.path
        names = [name for name in top.names() if name not in self.directories]
        return [name for name in names if not (top / name).is_dir() or _is_other_run(top / name)]


def _store(directory: HeldPath, name: str, content: bytes, context: Context) -> HeldPath:
    """Write a media file unless it is there, since its name follows from its content."""
    path = directory / name
    try:
        path.parent.mkdir()
    except NotADirectoryError:  # No retry would mend that.
        wanted, path = path, directory / f"{PRIVATE_DIR}/rejected/{path.name}"
        path.parent.mkdir()
        context.warn(
            f"{wanted.parent} is a file, so the media of that key go to {path.parent}, not where "
            "their rows say. Use another key."
        )
    if not path.exists():
        path.write_whole([content], durable=False)
    return path


def _find_streams(directory: HeldPath) -> Iterator[str]:
    for name in directory.names():
        with suppress(PermissionError):
            stream = directory / name
            is_here = stream.is_dir(follow_symlinks=False) and (stream / MANIFEST).exists()
            if is_here and not _is_other_run(stream):
                yield stream.relative
                yield from _find_streams(stream)


def _is_other_run(path: HeldPath) -> bool:
    try:
        return _is_run(read_manifest(path))
    except (PermissionError, ReadError):  # A failing disk says nothing of whose it is.
        return True


def _is_run(manifest: Manifest | None) -> bool:
    return manifest is not None and manifest.kind != "stream"
