"""Files that the user's own function saves into the run. No save destroys an earlier file.

A name that the run's history uses is never given out again. A file that a rewind has abandoned
keeps its name until its successor is whole, since it may be the model that the run resumed from.
"""

import inspect
import os
import posixpath
import shutil
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, Protocol

from steptally.rundir import replaced_folders
from steptally.schema.paths import check_file_name
from steptally.storage.stream import Stream
from steptally.storage.values import check_text


class Home(Protocol):
    """What an artifact needs from its run."""

    paths_in_use: dict[str, object]  # Relative to the run's directory.

    def directory_of(self, stream: Stream) -> Path | None: ...
    def is_abandoned(self, stream: Stream, path: str) -> bool: ...
    def note_path(self, stream: Stream, path: str, step: int) -> None: ...


class PlannedArtifact:
    """One `put_artifact`: `save` makes the file, and `put` logs it at the step of the call."""

    def __init__(
        self, home: Home, stream: Stream, key: str, ext: str, label: Any, save_func: Any
    ) -> None:
        if save_func is None:
            label, save_func = None, label
        if not callable(save_func) or inspect.iscoroutinefunction(save_func):
            raise TypeError(f"{key!r}: save_func must be a plain function of a path")
        if not isinstance(ext, str) or ext[:1] not in ("", "."):
            raise ValueError(f"{key!r}: ext must be a suffix such as '.png', not {ext!r}")
        self._home, self._stream, self._key, self._step = home, stream, key, stream.appender.iter
        self._save_func: Callable[[str], object] = save_func
        suffix = "" if label is None else "_" + str(label).replace(" ", "_")
        self._stem, self._ext = f"step_{self._step}{suffix}", ext
        self._name = self._numbered(1)

    def save(self) -> str | None:
        """Call the user's function, and return its path; or None, with no directory. Blocks."""
        if (directory := self._home.directory_of(self._stream)) is None:
            return None
        folder = directory / self._key

        def may_take(name: str) -> bool:
            is_free = not os.path.lexists(folder / name)
            return is_free or self._home.is_abandoned(self._stream, f"{self._key}/{name}")

        self._name = self._claim(may_take)
        path, draft = folder / self._name, folder / f".new-{self._name}"
        _remove(draft)  # A kill may have left one.
        try:
            if os.path.lexists(path):
                self._save_to(draft)
                _set_aside(path, directory, self._key)
                draft.rename(path)
            else:
                self._save_to(path)
        except BaseException:
            del self._home.paths_in_use[self._in_run(self._name)]
            raise
        return str(path)

    def put(self, path: str | None) -> str | None:
        if path is not None:
            self._stream.put_at({self._key: path}, self._step, prefix="")
            self._home.note_path(self._stream, f"{self._key}/{self._name}", self._step)
        return path

    def _save_to(self, path: Path) -> None:
        text = check_text(str(path), f"the path of {self._key!r}")
        try:
            os.makedirs(path.parent, exist_ok=True)
            self._save_func(text)
        except BaseException as error:
            error.add_note(
                f"The artifact {self._key!r} was not saved to {path}, and was not logged."
            )
            _remove(path)
            raise
        if not path.exists():
            raise ValueError(
                f"{self._key!r}: save_func did not create {path}, so it was not logged. "
                "If it adds a suffix of its own, pass that one as ext."
            )

    def _claim(self, is_fit: Callable[[str], bool]) -> str:
        """Return the first fit name that is not in use, and keep other threads from taking it."""
        ticket, in_use = object(), self._home.paths_in_use
        fit = filter(is_fit, map(self._numbered, count(1)))
        return next(name for name in fit if in_use.setdefault(self._in_run(name), ticket) is ticket)

    def _numbered(self, number: int) -> str:
        name = f"{self._stem}{f'-{number}' if number > 1 else ''}{self._ext}"
        return check_file_name(name, f"the artifact of {self._key!r},")

    def _in_run(self, name: str) -> str:
        return posixpath.join(self._stream.name, self._key, name)


def _remove(path: Path) -> None:
    with suppress(OSError):
        (shutil.rmtree if path.is_dir() else os.unlink)(path)


def _set_aside(path: Path, directory: Path, key: str) -> None:
    places = (directory / folder / key / path.name for folder in replaced_folders())
    aside = next(place for place in places if not os.path.lexists(place))
    aside.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(path, aside)
