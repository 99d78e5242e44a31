"""Files that the user's own function saves into the run."""

import inspect
import os
import posixpath
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from steptally.paths import check_file_name
from steptally.storage.stream import Stream
from steptally.storage.values import check_text


class Artifact:
    """It belongs to the step at which it was made. If there is no directory, nothing is saved."""

    def __init__(
        self,
        stream: Stream,
        find_directory: Callable[[], Path | None],
        on_saved: Callable[[str], None],
        key: str,
        ext: str,
        label: Any,
        save_func: Any,
    ) -> None:
        if save_func is None:
            label, save_func = None, label
        if not callable(save_func) or inspect.iscoroutinefunction(save_func):
            raise TypeError(f"{key!r}: save_func must be a plain function of a path")
        if not isinstance(ext, str) or ext[:1] not in ("", "."):
            raise ValueError(f"{key!r}: ext must be a suffix such as '.png', not {ext!r}")
        self._stream, self._key, self._step = stream, key, stream.appender.iter
        self._save_func, self._on_saved = save_func, on_saved
        suffix = "" if label is None else "_" + str(label).replace(" ", "_")
        self._name = check_file_name(f"step_{self._step}{suffix}{ext}", f"the artifact of {key!r},")
        self._find_directory = find_directory

    def save(self) -> str | None:
        """Return the path of the file that the user's function has made. It blocks."""
        if (directory := self._find_directory()) is None:
            return None
        key = self._key
        path = check_text(str(directory / key / self._name), f"the path of {key!r}")
        existed = os.path.lexists(path)
        try:
            os.makedirs(directory / key, exist_ok=True)
            self._save_func(path)
        except BaseException as error:
            error.add_note(f"The artifact {key!r} was not saved to {path}, and was not logged.")
            if not existed:
                with suppress(OSError):
                    os.unlink(path)
            raise
        if not os.path.exists(path):
            raise ValueError(
                f"{key!r}: save_func did not create {path}, so it was not logged. "
                "If it adds a suffix of its own, pass that one as ext."
            )
        self._on_saved(posixpath.join(self._stream.name, key, self._name))
        return path

    def put(self, path: str | None) -> str | None:
        if path is not None:
            self._stream.put_at({self._key: path}, self._step, prefix="")
        return path
