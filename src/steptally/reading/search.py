"""Find the runs in a tree of directories: each once, and no log passed over in silence."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from steptally.errors import ReadError, SteptallyWarning
from steptally.formats.records import first_few
from steptally.formats.wandb.framing import SUFFIX, is_wandb_file
from steptally.reading.folders import MAX_VAGUE_FILES, Folder, SeveralLogsError, is_mirror_store
from steptally.reading.foreign import wandb_folders as wandb
from steptally.schema.layout import MANIFEST
from steptally.schema.paths import literal_path
from steptally.schema.wandb_record import ARTIFACTS, FILES, RECORD, SYNCED, read_record, run_of
from steptally.util import source

_MAX_DEPTH = 100
_MAX_LOOKED_AT = 6  # Runs, where one is wanted.
_TRAINER_STATE = "trainer_state.json"


def find_runs(path: Path) -> Iterator[Path]:
    """Yield the runs at or below a path. Streams and shards count as parts of their run."""
    runs = _Search(top := run_of(path), _warn).runs()
    if (first := list(islice(runs, 1))) == [top]:
        yield literal_path(first.pop())  # The caller may want no more, and is spared the search.
    yield from map(literal_path, _without_synced([*first, *runs]))


def find_one_run(path: Path) -> Path:
    if not ((stat := source.stat(path)).is_file or stat.is_folder):
        reason = "is not a regular file or a directory" if any(stat) else "does not exist"
        raise ReadError(f"{path} {reason}.")
    notes: list[str] = []
    runs = _Search(path, notes.append).runs()
    if (found := list(islice(runs, 1))) != [path]:
        found += islice(runs, _MAX_LOOKED_AT - 1)
    if len(found) < _MAX_LOOKED_AT:  # The search has ended.
        found = _without_synced(found)
    if not found:
        problem = f"{path} holds no run: no JSON lines, CSV, event or .wandb file was found in it."
        raise ReadError(" ".join([problem, *list(dict.fromkeys(notes))[:3]]))
    if len(found) > 1:
        raise SeveralLogsError(path, found)
    for note in notes:
        _warn(note)
    return found[0]


def _without_synced(runs: list[Path]) -> list[Path]:
    """Leave out a TensorBoard folder if the wandb layer has copied all its logs to other runs."""
    synced: dict[Path, set[str]] = {}
    for run in runs:
        with suppress(TypeError, ValueError):  # The record is another tool's, or was edited.
            for name in read_record(run).get(SYNCED, ()):
                file = Path(os.path.realpath(run / name))
                synced.setdefault(file.parent, set()).add(file.name)

    def is_copied(run: Path) -> bool:
        if names := synced and synced.get(Path(os.path.realpath(run))):
            with suppress(ReadError):
                folder = Folder(run)
                return not folder.manifest and {log.path.name for log in folder.logs()} <= names
        return False

    return [run for run in runs if not is_copied(run)]


def _warn(note: str) -> None:
    warnings.warn(note, SteptallyWarning, stacklevel=2)


class _Search:
    """One walk down a tree, which remembers what belongs to the runs that it has found."""

    def __init__(self, top: Path, report: Callable[[str], None]) -> None:
        self._top = top
        self._report = report
        self._real_top = Path(os.path.realpath(top))
        self._seen: set[str] = set()
        self._parts: set[Path] = set()  # Of the runs found so far. A stream may lie levels down.

    def runs(self) -> Iterator[Path]:
        is_file = source.stat(self._top).is_file
        return iter([self._top]) if is_file else self._visit(self._top, None)

    def _visit(self, path: Path, outer: Folder | None) -> Iterator[Path]:
        """`outer` is the run that this folder is in."""
        try:
            folder = Folder(path)
        except ReadError:
            yield path  # Opening it tells what is wrong, and the runs beside it are still found.
            return
        if not folder.manifest and is_mirror_store(path):
            url = f"file://{self._top.absolute()}"
            self._report(f"{self._top} has a mirror's objects. Read it as {url} to see their runs.")
            return
        parts: set[Path] = set()
        with suppress(ReadError):  # A child cannot be read: it is searched, and found, by itself.
            logs = [] if folder.manifest else folder.known_logs
            parts |= self._parts_with(path, [log.path for log in logs])
            parts |= {part.path for part in (*folder.streams().values(), *folder.shards().values())}
        if has_found := bool(folder.manifest or parts - self._parts):
            outer = folder
            yield path
        self._parts |= parts | _copies_in_checkpoints(folder)
        if RECORD in folder.names:  # What the script has saved there is no run, whatever it holds.
            self._parts |= {path / FILES, path / ARTIFACTS}
        for child in self._children(folder):
            for run in self._visit(child, outer):
                has_found = True
                yield run
        if outer and outer.manifest:
            return  # The other files of one of our runs are its artifacts.
        others = [run for child in folder.hidden if child not in parts for run in _own_runs(child)]
        if not has_found and not outer:
            found = self._loose(folder) or others
            others = [run for run in others if run not in found]
            has_found = bool(found)
            yield from found
        elif outer is not folder:
            for log in folder.logs_with_steps():
                if is_wandb_file(log.path) or log.is_verl_log():
                    yield log.path  # Unlike a table, it cannot be a summary of the other runs.
                else:
                    others.append(log.path)
        if wandb.SUMMARY_FILE in folder.names and not has_found:
            self._report(f"{path} has wandb's summary, but not the .wandb file with its history.")
        if others:
            names = first_few(others)
            self._report(f"Passed over, beside other runs: {names}. Open each by its own path.")

    def _parts_with(self, path: Path, logs: list[Path]) -> set[Path]:
        """Return what the logs of the run at `path` make parts of it."""
        if not logs or logs[0].suffix != SUFFIX:
            return {path / log.relative_to(path).parts[0] for log in logs}
        self._seen |= {str(log.parent) for log in logs}  # A resumed run has several folders.
        subfolders = (path / name for name in wandb.SUBFOLDERS)
        return {folder for folder in subfolders if not source.stat(folder / MANIFEST).is_file}

    def _loose(self, folder: Folder) -> list[Path]:
        """A table under an unknown name is a run where it cannot be a summary of other runs."""
        try:
            return [folder.path] if folder.logs() else []
        except SeveralLogsError as several:
            return several.paths
        except ReadError:
            return [folder.path]

    def _children(self, folder: Folder) -> Iterator[Path]:
        for closed in folder.closed:
            self._report(f"{closed} was not searched for runs: permission denied.")
        if not folder.manifest and len(folder.vague_names()) > MAX_VAGUE_FILES:
            self._report(
                f"{folder.path} has over {MAX_VAGUE_FILES:,} .json, .log and .txt files, which "
                "were not searched for logs."
            )
        for child in folder.children:
            if len(child.parts) - len(self._top.parts) > _MAX_DEPTH:
                self._report(f"{child} was not searched for runs: it is {_MAX_DEPTH} levels down.")
            elif child not in self._parts and self._is_new(child):
                yield child

    def _is_new(self, child: Path) -> bool:
        real = Path(os.path.realpath(child))
        # A link such as `latest` leads to what the search finds under its own name.
        is_inside = real.is_relative_to(self._real_top) and child.is_symlink()
        if is_inside and "/." not in f"/{real.relative_to(self._real_top)}":
            return False
        is_new = str(real) not in self._seen and not self._real_top.is_relative_to(real)
        self._seen.add(str(real))
        return is_new


def _own_runs(hidden: Path) -> Iterator[Path]:
    """Hidden folders hold caches and editors' copies, so only a manifest counts there."""
    with suppress(OSError):
        files, folders = source.listing(hidden)
        if source.stat(hidden / MANIFEST).is_file:
            yield hidden
        elif "pyvenv.cfg" not in files and hidden.name != ".git":
            for child in (hidden / name for name in folders if not os.path.islink(hidden / name)):
                yield from _own_runs(child)


def _copies_in_checkpoints(folder: Folder) -> set[Path]:
    """Each checkpoint of a Transformers run has a copy of the history so far."""
    checkpoints = [
        child
        for child in folder.children
        if re.fullmatch(r"checkpoint-[0-9]+", child.name)
        and source.stat(child / _TRAINER_STATE).is_file
    ]
    # Our callback logs to the folder `steptally`.
    is_whole = (
        _TRAINER_STATE in folder.names or source.stat(folder.path / "steptally" / MANIFEST).is_file
    )
    return set(checkpoints if is_whole else checkpoints[:-1])
