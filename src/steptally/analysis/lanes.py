"""Lay one process's spans on lanes, as trace viewers need them.

Two spans of a lane are either apart, or one lies within the other and is of the same task. A span
with all that lies within it is a tree, and the trees share the fewest lanes that hold them.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from steptally.schema.layout import ROOT_STEP, Row

# Viewers count nanoseconds in 64 bits.
_MAX_SECONDS = 2**63 // 10**9
# A start and a duration come from two clocks, and each is rounded.
_ROUNDING_US = 2

_end_of = attrgetter("span.end_us")


@dataclass(slots=True)
class Span:
    key: str
    start_us: int
    end_us: int
    task: Hashable
    details: dict[str, Any]


Tree = list[Span]


@dataclass(slots=True)
class _Open:
    span: Span
    parent: "_Open | None"
    tree: Tree


def as_span(row: Row) -> Span | None:
    match row:
        case {
            "key": str(key),
            "start": int(start) | float(start),
            "duration": int(duration) | float(duration),
            "task": str(task),
            "task_id": int(task_id),
        } if 0 <= start < _MAX_SECONDS and 0 <= duration < _MAX_SECONDS - start:
            step = row.get(ROOT_STEP)
            details = {"step": step if isinstance(step, int) else None, "task": task}
            # Rounding the end, and not the duration, keeps the order of all starts and ends.
            start_us, end_us = round(start * 1e6), round((start + duration) * 1e6)
            return Span(key, start_us, end_us, (task_id, task), details)
    return None


def lay_out(spans: Iterable[Span]) -> list[list[Span]]:
    """Take spans in the order in which they ended. In each lane, outer spans come first."""
    by_task: dict[Hashable, list[Span]] = {}
    for span in spans:
        by_task.setdefault(span.task, []).append(span)
    trees = []
    for own in by_task.values():
        _undo_rounding(own)
        trees += _nest(own)
    return _share_lanes(trees)


def _undo_rounding(spans: list[Span]) -> None:
    """Trim a span that only just sticks out of its parent, or into the span after it."""
    later: list[Span] = []
    for span in reversed(spans):
        start, end = span.start_us, span.end_us
        while later and _is_before(span, later[-1]):
            end = min(end, later.pop().start_us)
        if later:
            outer = later[-1]
            if 0 < outer.start_us - span.start_us <= _ROUNDING_US:
                start = outer.start_us
            if 0 < span.end_us - outer.end_us <= _ROUNDING_US:
                end = min(end, outer.end_us)
        span.start_us, span.end_us = min(start, end), end
        later.append(span)


def _is_before(span: Span, other: Span) -> bool:
    return span.start_us < other.start_us and span.end_us <= other.start_us + _ROUNDING_US


def _nest(spans: list[Span]) -> list[Tree]:
    """Put each span of one task into the tightest that has room for it, or begin a tree."""
    trees: list[Tree] = []
    innermost: list[_Open] = []  # One for each tree that is open, by their ends.
    latest_first = spans[::-1]  # Of two spans with the same times, the outer one ended last.
    for span in sorted(latest_first, key=lambda span: (span.start_us, -span.end_us)):
        while innermost and _is_over(innermost[0].span, span):
            if outer := innermost.pop(0).parent:
                insort(innermost, outer, key=_end_of)
        index = bisect_left(innermost, span.end_us, key=_end_of)
        if index < len(innermost):
            parent = innermost.pop(index)
            opened = _Open(span, parent, parent.tree)
        else:
            opened = _Open(span, None, [])
            trees.append(opened.tree)
        opened.tree.append(span)
        insort(innermost, opened, key=_end_of)
    return trees


def _is_over(earlier: Span, span: Span) -> bool:
    return earlier.end_us <= span.start_us and earlier.end_us < span.end_us


def _share_lanes(trees: list[Tree]) -> list[list[Span]]:
    lanes: list[list[Span]] = []
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    for (start, end), tree in sorted(((_extent(t), t) for t in trees), key=lambda pair: pair[0]):
        while busy and busy[0][0] <= start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        if not free:
            free.append(len(lanes))
            lanes.append([])
        lane = heapq.heappop(free)
        lanes[lane] += tree
        heapq.heappush(busy, (end, lane))
    return lanes


def _extent(tree: Tree) -> tuple[float, float]:
    """A span of no duration gets a margin, or it would pass for a part of a tree it touches."""
    instants = {span.start_us for span in tree if span.start_us == span.end_us}
    start, end = tree[0].start_us, tree[0].end_us
    return start - 0.5 * (start in instants), end + 0.5 * (end in instants)
