"""`resume=<step>`: which rows the step abandons, and whether it fits the rows that are there.

The root's rows are judged by their step, and a stream's by their `_root_iter`. The highest of
those that are kept, internal streams aside, is the run's reach.
"""

import heapq
import math
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress, count, islice, repeat
from operator import le, sub
from typing import Any

from steptally.errors import ResumeError
from steptally.formats.file import SinkFile
from steptally.formats.survey import Ranges, Survey, highest
from steptally.rundir.directory import Directory
from steptally.schema.layout import INTERNAL_STREAMS, MAX_STEP

# The wait for a run's next row, such as an episode's end, may be longer than any so far.
_GAPS_AFTER_A_CLOSE = 4


class StepCut:
    """Reads every log of a run once, and changes nothing before `repair`."""

    def __init__(self, directories: Mapping[str, Directory], step: int) -> None:
        self._step = step or -MAX_STEP  # Step 0 starts over, so it abandons negative steps too.
        self._root = directories[""]
        self._logs = {name: directory.logs() for name, directory in directories.items()}
        self._user_names = [name for name in directories if name not in INTERNAL_STREAMS]
        self._surveys: dict[str, Survey] = {}  # By each file's path in the run.
        for name, logs in self._logs.items():
            for log in logs:
                self._read(name, log)

    def refuse_if_unclear(self) -> None:
        for name in self._streams_without_root_steps():
            last = highest(survey.highest_step for survey in self._surveys_in([name]))
            if last is not None and last >= self._step:
                raise ResumeError(
                    f"resume={self._step} is a step of the root, and does not say which rows of "
                    f"the stream {name!r} in {self._root.path} to keep: its own steps go up to "
                    f"{last}, but its last rows were logged while the root stood at step "
                    f"{self._reach()}. Nothing was changed. Resume from a mark that checkpoint() "
                    "gave, log the stream's rows with root_step=, or pass resume=True to go on at "
                    "the end."
                )

    def repair(self) -> None:
        for name, logs in self._logs.items():
            for log in logs:
                if log.end_on_whole_record(self._survey(log).size, foreign=False):
                    self._read(name, log)

    def abandoned(self, log: SinkFile[Any]) -> Ranges:
        return self._survey(log).abandoned

    def highest_kept(self, log: SinkFile[Any]) -> int | None:
        return self._survey(log).highest_step

    def missing_steps(self) -> list[int] | None:
        """Return the first and last step of the hole that the resume leaves, if it leaves one.

        A run need not log at every step. So a hole is wider than any gap between its steps.
        """
        if all(survey.highest_step is None for survey in self._surveys_in([""])):
            for log in self._root.foreign_event_logs():  # As for the counter: the last resort.
                self._logs[""].append(log)
                self._read("", log)
        if self._step <= 1 or any(map(self._hides_its_steps, self._user_names)):
            return None
        if (reach := self._reach()) is None:
            began_there = self._abandons_rows() and not self._root.manifest.continues
            return None if began_there else [0, self._step - 1]
        by_own_steps = self._streams_without_root_steps()
        own_steps = [survey.highest_step for survey in self._surveys_in(by_own_steps)]
        reach = max([reach, *(step for step in own_steps if step is not None)])
        if self._abandons_rows() or reach + 1 >= self._step:
            return None
        hole = self._step - reach
        if self._root.manifest.closed:  # It is no copy of a live run, so little can be missing.
            surveys = self._surveys_in(self._user_names)
            if not (by_own_steps or any(survey.has_several_root_steps for survey in surveys)):
                return None
            hole = max(2, math.ceil(hole / _GAPS_AFTER_A_CLOSE))
        if _has_gap(self._steps_shown(by_own_steps), hole):
            return None
        return [reach + 1, self._step - 1]

    def _read(self, name: str, log: SinkFile[Any]) -> None:
        try:
            self._surveys[log.path.relative] = log.survey(self._step, in_stream=bool(name))
        except NotImplementedError:
            raise ValueError(
                f"{log.path} cannot be rewound to a step: its sink has no scan(), or its class "
                "has not been imported. Nothing was rewound; resume from a mark that checkpoint() "
                "gave."
            ) from None

    def _survey(self, log: SinkFile[Any]) -> Survey:
        return self._surveys[log.path.relative]

    def _surveys_in(self, names: Iterable[str]) -> list[Survey]:
        return [self._survey(log) for name in names for log in self._logs[name]]

    def _reach(self) -> int | None:
        return highest(survey.highest_root_step for survey in self._surveys_in(self._user_names))

    def _abandons_rows(self) -> bool:
        return any(survey.abandoned for survey in self._surveys_in(self._user_names))

    def _streams_without_root_steps(self) -> list[str]:
        """Return the streams whose last rows may be from either side of the step.

        Those were logged while the root stood still, well before it: ever since the root's last
        kept row or, if it has none, all along.
        """
        reach = self._reach()
        last_of_root = highest(survey.highest_step for survey in self._surveys_in([""]))
        if reach is None or reach + 1 >= self._step:
            return []
        root_went_on = self._abandons_rows() if last_of_root is None else reach != last_of_root + 1
        if root_went_on:
            return []

        def is_at_reach(name: str) -> bool:
            surveys = self._surveys_in([name])
            has_moved = last_of_root is None and any(s.has_several_root_steps for s in surveys)
            return highest(s.highest_root_step for s in surveys) == reach and not has_moved

        return [name for name in self._user_names if name and is_at_reach(name)]

    def _hides_its_steps(self, name: str) -> bool:
        """Say whether a directory has rows, and no file there tells the root's step for any."""
        if any(s.abandoned or s.highest_root_step is not None for s in self._surveys_in([name])):
            return False
        continued = [log for log in self._logs[name] if log.is_continued]
        return any(log.path.size() > log.header_size() for log in continued)

    def _steps_shown(self, by_own_steps: list[str]) -> Iterator[Sequence[int]]:
        """Read the files again: only a step that lies past the reach needs all their steps."""
        for name in self._user_names:
            in_stream = bool(name) and name not in by_own_steps
            for log in self._logs[name]:
                yield from (block.root_steps for block in log.span_blocks(in_stream=in_stream))


def _has_gap(blocks: Iterable[Sequence[int]], width: int) -> bool:
    """Say whether two steps, with none between them in any block, are `width` or more apart."""
    clusters = [_clusters(_packed(sorted(block)), width) for block in blocks if block]
    reached = None
    for first, last in heapq.merge(*clusters):
        if reached is not None and first - reached >= width:
            return True
        reached = highest([reached, last])
    return False


def _packed(steps: list[int]) -> Sequence[int]:
    """Return them at eight bytes each, unless another tool's steps are too large for that."""
    try:
        return array("q", steps)
    except OverflowError:
        return steps


def _clusters(steps: Sequence[int], width: int) -> Iterator[tuple[int, int]]:
    """Split sorted steps at each gap of `width` or more, and yield each part's first and last."""
    is_gap = map(le, repeat(width), map(sub, islice(steps, 1, None), steps))
    start = 0
    for end in compress(count(1), is_gap):
        yield steps[start], steps[end - 1]
        start = end
    yield steps[start], steps[-1]
