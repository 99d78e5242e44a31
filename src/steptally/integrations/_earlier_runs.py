"""What a trainer finds in its directory: the steps of an earlier run, and that run's siblings.

Siblings are the runs that adapters were told to write to one directory: `name`, `name-2` and so on.
Each later one has a marker file, so that a user's own `name-2` is never taken for one of them.
"""

import glob
from array import array
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import compress, count, groupby, pairwise
from pathlib import Path
from typing import Any

from steptally.errors import ReadError
from steptally.schema.layout import MANIFEST, STEP

RowTest = Callable[[Mapping[str, Any]], bool]

_MARKER = ".steptally-sibling"


class Past:
    """The steps that a run has already. `is_trainers` picks the rows on the trainer's counter."""

    def __init__(
        self, rows: Iterable[Mapping[str, Any]], is_trainers: RowTest, status: str = "unknown"
    ) -> None:
        self.status = status
        self._steps = array("q")  # Of all rows, in the order of their writing.
        self._is_trainers = bytearray()
        for row in rows:
            self._steps.append(row[STEP])
            self._is_trainers.append(is_trainers(row))
        self.trainer_steps = set(compress(self._steps, self._is_trainers))

    @classmethod
    def read(cls, directory: Path, is_trainers: RowTest) -> "Past":
        from steptally.reading import open_run

        with suppress(ReadError):
            if (directory / MANIFEST).exists():
                run = open_run(directory)
                return cls(run.rows(), is_trainers, run.status)
        return cls((), is_trainers)

    @property
    def is_mostly_trainers(self) -> bool:
        return 2 * len(self.trainer_steps) > len(set(self._steps))

    def ended_before(self, step: int) -> bool:
        """Say whether the training surely stopped short of `step`. A kill may have cost rows."""
        if self.status not in ("finished", "interrupted") or not self.trainer_steps:
            return False
        steps = [0, *sorted(self.trainer_steps)]
        return steps[-1] + 2 * max(later - earlier for earlier, later in pairwise(steps)) + 1 < step

    def resume_option(self, step: int) -> int | bool:
        """Return the `resume=` that sets aside the rows from `step` on, or True to keep all."""
        if not self.trainer_steps or max(self._steps) + 1 < step or self._has_other_steps(step):
            return True
        # A rewind that keeps no row would take the steps before the first log for lost ones.
        return step if min(self._steps) < step else min(step, 1)

    def _has_other_steps(self, step: int) -> bool:
        """Say whether a row from before the checkpoint is at `step` or later.

        Its step then counts something else, such as tokens, and a rewind would take it too.
        """
        last_kept = max((own for own in self.trainer_steps if own < step), default=None)
        rows = enumerate(zip(self._steps, self._is_trainers, strict=True))
        end = next((index for index, row in rows if row == (last_kept, True)), 0)
        return any(earlier >= step for earlier in self._steps[:end])


def siblings_by_likeness(first: Path, config: Mapping[str, Any] | None) -> list[list[Path]]:
    """Group the siblings by how far their configs differ from `config`, the newest first."""
    markers = first.parent.glob(f"{glob.escape(first.name)}-*/{_MARKER}")
    endings = (marker.parent.name.removeprefix(f"{first.name}-") for marker in markers)
    numbers = sorted(map(int, filter(str.isdecimal, endings)), reverse=True)
    if not (numbers and first.exists()):
        return [[first]]
    newest_first = [*map(partial(_numbered, first), numbers), first]
    distance = {each: len(changed_keys(each, config)) for each in newest_first}.__getitem__
    return [list(equals) for _, equals in groupby(sorted(newest_first, key=distance), distance)]


def resumed_sibling(siblings: list[list[Path]], step: int, read: Callable[[Path], Past]) -> Path:
    """Return the closest sibling that has trained, preferring one that can have reached `step`.

    A run that crashed before its first row may still have saved a checkpoint. That is likelier than
    that an older run, which has finished, should be rewound.
    """
    for equals in siblings:
        crashed, too_short = list[Path](), list[Path]()
        for directory in equals:
            if (past := read(directory)).ended_before(step):
                too_short.append(directory)
            elif past.trainer_steps:
                return crashed[0] if crashed and past.status == "finished" else directory
            elif past.status in ("failed", "killed"):
                crashed.append(directory)
        if crashed or too_short:
            return (crashed or too_short)[0]
    return siblings[0][0]


def new_sibling(first: Path, shard: str | None) -> Path:
    """Claim the next sibling. A job's ranks get the same one, since each claims only its shard."""
    numbers = count(2)
    while True:
        directory = _numbered(first, next(numbers))
        if directory.exists() and not (directory / _MARKER).exists():
            continue
        with suppress(FileExistsError):
            (directory / (shard or "")).mkdir(parents=True)
            (directory / _MARKER).touch()
            return directory


def changed_keys(directory: Path, config: Mapping[str, Any] | None) -> set[str]:
    """Return the keys in which the config of the run there differs from `config`, if given."""
    if not config:
        return set()
    from steptally.reading import open_run

    try:
        stored = open_run(directory).config
    except ReadError:
        stored = {}
    return {key for key in {*config, *stored} if stored.get(key) != config.get(key)}


def _numbered(first: Path, number: int) -> Path:
    return first.with_name(f"{first.name}-{number}")
