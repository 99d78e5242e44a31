"""The adapters' interface to the storage: they import nothing else of this package.

`HostedStorage` has the calls that they need beyond the public ones. An adapter's files go through
it too. Each is noted in the journal at a step of the root, so that a durable flush covers it, and a
rewind takes it away with the rows of that step.
"""

import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import ormsgpack

from steptally.core import records
from steptally.errors import SteptallyError
from steptally.schema import journal
from steptally.schema.layout import (
    CHANGES_FILE,
    CONFIG,
    INTERNAL_STREAMS,
    JOURNAL_STREAM,
    MEDIA_FILE_NAME,
    PRIVATE_DIR,
    Row,
)
from steptally.schema.paths import check_relative_path
from steptally.storage.attempt import AttemptTracker, Ending
from steptally.storage.backlog import Overload, Stats
from steptally.storage.event_storage import EventStorage, Sinks
from steptally.storage.settings import (
    OnFull,
    Settings,
    check_choice,
    check_output_dir,
    check_pending_bytes,
    check_shard,
    check_sinks,
)
from steptally.storage.stream import Stamps
from steptally.storage.values import (
    Items,
    RowTooLargeError,
    as_numpy,
    as_text,
    check_step,
    element_count,
    is_numeric,
    items_now,
    recipes,
    rows,
)
from steptally.storage.values.plain_config import check_config, fields_of
from steptally.storage.values.recipes import Recipe
from steptally.storage.values.tolerant import (
    Tolerant,
    as_file_name,
    as_folder_name,
    outline,
    shortened,
    with_free_names,
)
from steptally.util.json_text import lines_of
from steptally.util.notices import warn

__all__ = [
    "AttemptTracker", "Ending", "EventStorage", "HostedStorage", "Items", "OnFull", "Overload",
    "Recipe", "Stamps", "Stats", "Tolerant", "as_file_name", "as_folder_name", "as_numpy",
    "as_text", "check_choice", "check_config", "check_output_dir", "check_pending_bytes",
    "check_shard", "check_step", "element_count", "fields_of", "is_numeric", "items_now", "outline",
    "pack_row", "recipes", "replace_file", "shortened", "unpack_row", "with_free_names",
]  # fmt: skip

Save = Callable[[Path], object]

_ENVELOPE_BYTES = 64  # What `pack_row` adds to a record.


class HostedStorage(EventStorage):
    """An `EventStorage` for a host program, whose keys, values and files we cannot choose."""

    # The folders at the top that the adapter keeps for itself, so that no key gets one.
    kept_folders: re.Pattern[str] | None = None

    @property
    def settings(self) -> Settings:
        return self._settings

    @property
    def sink_names(self) -> tuple[str, ...]:
        return self._own_stream.sink_names

    @property
    def open_step(self) -> int:
        """The first step that no `log` has ended."""
        return self._own_stream.open_step

    # Opening and closing.

    def before_closing(self, write: Callable[[], None]) -> None:
        """Call `write` however the storage closes, also at the exit of a process."""

        def write_or_warn() -> None:
            try:
                write()
            except (SteptallyError, OSError, ValueError) as error:
                warn(str(error))

        self._open_run.before_closing.append(write_or_warn)

    def as_helper(self) -> Self:
        """Before the open, say that this process may idle or be killed, which is then no alert."""
        self._settings = self._settings._replace(is_helper=True)
        return self

    def end_as(self, ending: Ending) -> None:
        """Have the close record an ending that another process has described."""
        self._open_run.attempt.end_as(**ending)

    def end_by(self, error: BaseException | None) -> None:
        """Have the close record this exception, or success, whatever is being handled then."""
        self._open_run.attempt.end_by(error)

    def expect_exit(self, reason: BaseException | None) -> None:
        """Have the close record this exception, if an exit ends the program before the close."""
        self._open_run.attempt.reason_to_exit = reason

    @staticmethod
    def is_in_use(directory: Path) -> bool:
        """Say whether a storage, in any process, has this run or shard open."""
        from steptally.rundir.locks import OWNER_LOCK, Lock
        from steptally.util.disk import Anchor

        try:
            with closing(Anchor.open(directory)) as anchor:
                Lock(anchor.top / OWNER_LOCK).release()
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    @staticmethod
    def ask_mirror(errand: str, url: str, *arguments: Any) -> Any:
        """Run a function of `mirror/errands.py`, to see a bucket's runs before an open. Blocks."""
        from steptally.storage.client.errands import ask_mirror

        return ask_mirror(errand, url, *arguments)

    def rewind_shards(self, shards: Iterable[str | None], step: int) -> None:
        """Before the open, rewind shards that no process has. None is the run's own directory."""
        from steptally.storage.resume.departed import rewind_idle

        for shard in shards if self.output_dir else ():
            directory = Path(self.output_dir or "", shard or "")
            rewind_idle(self._settings._replace(shard=shard), directory, step)

    # Rows.

    def stream(self, name: str, sinks: Sinks | None = None) -> Self:
        return cast(Self, super().stream(name, sinks))

    def outlet(self, directory: str, sinks: Sinks) -> Self:
        """Return a storage whose rows go to these sinks alone, and carry no `_root_iter`.

        Several can share a directory: "", or one below the root.
        """
        run, declared = self._open_run, check_sinks(sinks, self._settings.writer)
        run.root.check_open()
        if directory:
            directory = run.check_subdirectory(run.root, directory, "the directory")
        return cast(Self, self._storage_of(run.add_stream(directory, declared, None)))

    def log_at(self, time: float, values: Mapping[str, Any], step: int | None) -> None:
        """Like `log`, for a row that was made at another time."""
        self._own_stream.log_at(time, values, step)

    def alert_at(self, step: int, title: str, text: str, level: str) -> None:
        """Like `alert`, at that step of the run."""
        self._open_run.alert(title, text, level, step)

    def log_record(self, record: records.Record, stamps: Stamps) -> None:
        """Log what `unpack_row` has returned."""
        self._own_stream.write([record], stamps)

    def log_split(
        self, charts: Mapping[str, Recipe | None], values: Mapping[str, Any], step: Any
    ) -> None:
        """Like `log`, but for the keys of `charts`, event files get that recipe, or nothing."""
        stream = self._own_stream
        charts = {self.full_key(key): recipe for key, recipe in charts.items()}
        row = rows.freeze_row(values, stream.prefix(), stream.max_row_bytes)
        split = {"row": row, "charts": {key: charts[key] for key in charts if key in row}}
        stream.write([rows.pack(split, step, None, stream.max_row_bytes, records.SPLIT_ROW)])

    # Notes: what an adapter must know after a resume, and cannot learn from the rows.

    @cached_property
    def notes(self) -> Row:
        """The notes that the open has left, and those made since. Change them only by `note`."""
        from steptally.formats.jsonl.sink import replay

        if self.output_dir and (path := self.output_dir / JOURNAL_STREAM / CHANGES_FILE).exists():
            with path.open("rb") as file:
                return replay(lines_of(file))
        return {}

    def note(self, values: Row, step: int | None = None) -> None:
        """Keep small plain values, until a rewind to before `step`; by default the present one."""
        self.notes.update(values)
        self._open_run.note({"set": values}, step)

    # Media and files. Paths are relative to this storage's directory.

    def folder_for(self, key: str) -> str:
        """Return the key if it can name a stream or a folder of media, or else a name that can."""
        full = self.full_key(key)
        parts = full.split("/")
        is_kept = full in INTERNAL_STREAMS or (
            self.kept_folders and self.kept_folders.fullmatch(parts[0])
        )
        is_fit = all(p == as_folder_name(p) and not p.endswith((".json", ".csv")) for p in parts)
        with suppress(ValueError):
            if is_fit and not is_kept:
                return self._file_key(key)
        return as_file_name(f"{full}/")

    def put_media(
        self, key: str, recipe: Recipe, step: int | None, time: float | None = None
    ) -> None:
        """Take what the hosts' own writers take: any key, any kind of file, and any size."""
        full, stream = self.full_key(key), self._own_stream
        folder = self.folder_for(key) if recipes.makes_a_file(recipe) else None
        try:
            if recipe[0] != "file" or MEDIA_FILE_NAME.fullmatch(_media_name(0, recipe[1]).encode()):
                return stream.put_media(full, recipe, step, folder, time)
        except RowTooLargeError:
            if recipe[0] == "text":
                raise
        with suppress(RowTooLargeError):
            if recipe[0] != "file":  # Encoded, it may be small enough for the queue.
                return stream.put_media(full, recipe := _finished(recipe), step, folder, time)
        path = self.save_media(folder or "", recipe, self.iter if step is None else step)
        row = rows.pack({full: path}, step, None, self._own_stream.max_row_bytes)
        return self._own_stream.write([row], Stamps(time))

    _put_media = put_media

    def save_media(self, folder: str, recipe: Recipe, step: int) -> Any:
        """Encode and write a medium now, with no row. Return its path, or a histogram's fields."""
        kind, first, content, *_ = _finished(recipe)
        if kind == "binned":
            return first
        name = f"{folder}/{_media_name(step, first)}"
        self.save_file(name, lambda path: path.write_bytes(content), step)
        return name

    def save_file(self, name: str, save: Save, step: int | None) -> None:
        """Have `save` make a file or a folder, which appears under `name` only once it is whole.

        With no `step` it outlasts every rewind. It blocks.
        """
        with self._writing(name, step, appends=False) as directory:
            if directory:
                _save_whole(directory, name, save)

    def save_shared_file(self, name: str, save: Save) -> None:
        """Like `save_file` with no step, but a shard puts it in the directory that all share."""
        if not self._settings.shard:
            self.save_file(name, save, None)
        elif directory := self._open_run.directory_of(self._open_run.root):
            _save_whole(directory.parent, check_relative_path(name, "the file"), save, directory)

    def save_config(self, config: Row) -> None:
        """Write a checked config as the run's first, but leave TensorBoard's hparams for later."""
        if config:
            from steptally.rundir.config import encode_config

            self.save_file(CONFIG, lambda path: path.write_bytes(encode_config(config)), None)

    def append_file(self, name: str, content: bytes, step: int) -> None:
        """Add to a file, such as another tool's list of files. A rewind cuts it back. It blocks."""
        with self._writing(name, step, appends=True) as directory:
            if directory:
                with (directory / name).open("ab") as file:
                    file.write(content)

    @contextmanager
    def _writing(self, name: str, step: int | None, *, appends: bool) -> Iterator[Path | None]:
        """Yield the directory. The note comes first, so that a rewind knows even a torn file."""
        run, stream = self._open_run, self._own_stream
        in_run = posixpath.join(stream.name, check_relative_path(name, "the file"))
        if (directory := run.directory_of(stream)) is None:
            yield None
            return
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        if step is not None:
            size = path.stat().st_size if appends and path.exists() else None
            run.note(journal.file_note(in_run, size), step)
        yield directory
        for each in (path, *(path.rglob("*") if path.is_dir() else ())):
            run.sync_later(posixpath.join(stream.name, each.relative_to(directory).as_posix()))

    def _new_member(self) -> EventStorage:
        return object.__new__(HostedStorage)

    def _stands_for_the_process(self) -> bool:
        return bool(self._settings.sinks)  # With none, it only holds outlets.


def pack_row(values: Mapping[str, Any], step: Any, stamps: Stamps, max_bytes: int) -> bytes:
    """Snapshot a row for another process to log, refusing what `EventStorage.log` refuses."""
    step = None if step is None else check_step(step)
    row = rows.freeze_row(values, "", max_bytes)
    record = rows.pack(row, step, int(step is None), max_bytes - _ENVELOPE_BYTES)
    packed, *arrays = record.parts
    raw = b"".join([array.tobytes() for array in arrays])
    return ormsgpack.packb((record.kind, packed, raw, step, *stamps))


def unpack_row(row: bytes) -> tuple[records.Record, float, int | None]:
    """Return the record, the time and the root's step that `pack_row` has packed."""
    kind, packed, raw, step, time, root_step = ormsgpack.unpackb(row)
    size = records.HEAD.size + len(packed) + len(raw)
    record = records.Record(kind, (packed, memoryview(raw)), size, step, int(step is None))
    return record, time, root_step


def replace_file(path: Path, content: bytes) -> None:
    """Write a small file whole, for a process that may have no storage open. No rewind takes it."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_bytes(content)
    draft.replace(path)


def _save_whole(directory: Path, name: str, save: Save, own: Path | None = None) -> None:
    """The draft is made in `own` or else in `directory`, where no reader looks."""
    path, private = directory / name, (own or directory) / PRIVATE_DIR
    for folder in (path.parent, private):  # The writer may not have made a new stream's yet.
        folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="draft-", dir=private) as drafts:
        save(draft := Path(drafts, "new"))
        if draft.is_dir() and path.is_dir():
            path.rename(Path(drafts, "earlier"))
        draft.replace(path)


def _media_name(step: int, extension: str) -> str:
    return f"step_{step}_{os.urandom(4).hex()}.{extension}"


def _finished(recipe: Recipe) -> Recipe:
    if recipe[0] in ("file", "binned"):
        return recipe
    from steptally.formats.media import codecs  # It loads numpy.

    return codecs.finish(recipe)
