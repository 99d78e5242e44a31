"""Adds up the spans of one reading of a file, for a repair or a resume by step. No I/O."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from operator import le
from typing import NamedTuple

from steptally.formats.sink import Span

Ranges = list[tuple[int, int]]


class SpanBlock(NamedTuple):
    """Consecutive spans, as columns. A column of steps is empty if they have none."""

    sizes: Sequence[int]
    steps: Sequence[int]
    root_steps: Sequence[int]  # In the root's own files, this is `steps`.


def as_blocks(spans: Iterable[Span], in_stream: bool) -> Iterator[SpanBlock]:
    for _, alike in groupby(spans, lambda span: (span.step is None, span.root_step is None)):
        sizes, *columns = zip(*alike, strict=True)
        steps, root_steps = (() if column[0] is None else column for column in columns)
        yield SpanBlock(sizes, steps, root_steps if in_stream else steps)


@dataclass
class Survey:
    """What one reading of a file shows: its whole records, and those that a step abandons."""

    cut: int | None  # Rows from this step of the root on are abandoned.
    size: int = 0  # Of the whole records: in positions while they are added, and then in bytes.
    abandoned: Ranges = field(default_factory=list)
    # These describe the rows that are kept.
    highest_step: int | None = None
    highest_root_step: int | None = None
    has_several_root_steps: bool = False

    def add(self, block: SpanBlock) -> None:
        last = max(block.root_steps, default=None)
        if self.cut is None or last is None or last < self.cut:
            self._keep(block, last)
        elif min(block.root_steps) >= self.cut:
            self._abandon(sum(block.sizes))
        else:
            end = 0
            for _, alike in groupby(block.root_steps, partial(le, self.cut)):
                start, end = end, end + len(list(alike))
                self.add(SpanBlock(*(column[start:end] for column in block)))

    def _keep(self, block: SpanBlock, last: int | None) -> None:
        sizes, steps, root_steps = block
        self.size += sum(sizes)
        last_step = last if steps is root_steps else max(steps, default=None)
        self.highest_step = highest([self.highest_step, last_step])
        if last is not None:
            if not self.has_several_root_steps:
                differs = self.highest_root_step not in (None, last)
                self.has_several_root_steps = differs or min(root_steps) != last
            self.highest_root_step = highest([self.highest_root_step, last])

    def _abandon(self, size: int) -> None:
        joins = self.abandoned and self.abandoned[-1][1] == self.size
        start = self.abandoned.pop()[0] if joins else self.size
        self.size += size
        self.abandoned.append((start, self.size))


def highest(steps: Iterable[int | None]) -> int | None:
    return max((step for step in steps if step is not None), default=None)
