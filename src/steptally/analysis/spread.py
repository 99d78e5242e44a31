"""Choosing the few rollouts that stand for a step in a report.

Rewards are often 0 or 1, so the ends of their order are ties. These are broken in favour of the
groups that did worst, and of prompts and groups that have not been shown yet.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

from steptally.analysis.groups import group_of
from steptally.analysis.media import Steps
from steptally.analysis.rollouts import preview_of
from steptally.analysis.summary import Fields
from steptally.reading import pooling
from steptally.reading.lookup import all_whole
from steptally.reading.reader import RunReader
from steptally.reading.segments import shortened
from steptally.schema.layout import Row

_MAX_CATEGORIES = 12
_GIST_CHARS = 150


def sample_of(
    part: RunReader, step: float | None, by: str | None, score: str, prompt: str, labels: list[str]
) -> Fields:
    """Return a page of rows in groups, the worst first. Without `by`, find the key to group by."""
    place = (steps := Steps(part)).around(step)
    names = [name for name in dict.fromkeys([*labels, prompt, by]) if name]
    rows = list(part.stubs([*names, score], (steps.clock, place["step"], place["step"])))
    total = len(rows)
    rows = [row for row in rows if pooling.is_number(row.get(score))] or rows
    scores = [row[score] if pooling.is_number(row.get(score)) else 0 for row in rows]
    groups = {name: _Groups(rows, scores, name) for name in ("", *names)}
    most = min(_MAX_CATEGORIES, len(rows) // 2) if score else 0
    categories = [name for name in names if name != prompt and 1 < len(groups[name].means) <= most]
    if by is None:
        by = min(categories, key=lambda name: groups[name].shortfall, default="")
    own = groups[by]
    chosen = _choose(scores, own, groups[prompt], [groups[name] for name in (*categories, prompt)])
    chosen.sort(key=lambda at: (_rank(own.mean_at(at)), own.of[at], _rank(scores[at])))
    previews = []
    for at, row in zip(chosen, all_whole(rows[at] for at in chosen), strict=True):
        group = {"tag": str(own.of[at]), "count": own.counts[own.of[at]], "mean": own.mean_at(at)}
        preview: Fields = preview_of(row) | {"step": place["step"], "group": group if by else None}
        previews.append(preview | {"gists": list(map(_cut, preview["gists"]))})
    return {"place": place, "rows": previews, "total": total, "notes": [], "by": by}


class _Groups:
    """A step's rows by their values of one key. `of` has the number of each row's group."""

    def __init__(self, rows: list[Row], scores: list[float], key: str) -> None:
        numbers: dict[object, int] = defaultdict(lambda: len(numbers))
        self.of = [numbers[group_of(shortened(row.get(key)))] for row in rows]
        members: list[list[float]] = [[] for _ in numbers]
        for number, score in zip(self.of, scores, strict=True):
            members[number].append(score)
        self.counts = list(map(len, members))
        self.means: list[float] = list(map(pooling.mean, members))
        # A small group is often far below the mean by chance, so its size counts too.
        mean = pooling.mean(scores)
        sizes_and_means = zip(self.counts, self.means, strict=True)
        self.shortfall = min(_rank((own - mean) * size**0.5) for size, own in sizes_and_means)

    def mean_at(self, at: int) -> float:
        return self.means[self.of[at]]

    def repeats(self, at: int, chosen: Sequence[int]) -> int:
        return sum(self.of[other] == self.of[at] for other in chosen)


def _choose(
    scores: list[float], groups: _Groups, prompts: _Groups, hints: list[_Groups]
) -> list[int]:
    """Take the worst row, two more from the worst group, one from another, and two good ones."""
    everyone = range(len(scores))
    lowest = min(groups.of, key=lambda number: _rank(groups.means[number]))
    worst = [at for at in everyone if groups.of[at] == lowest]
    others = [at for at in everyone if groups.of[at] != lowest]
    expected = [_rank(sum(hint.mean_at(at) for hint in hints)) for at in everyone]
    chosen: list[int] = []

    def take(sign: int, *pools: Sequence[int]) -> None:
        first = len(chosen)

        def order(at: int) -> tuple[float, ...]:
            repeats = groups.repeats(at, chosen), prompts.repeats(at, chosen)
            rank = sign * _rank(scores[at])
            return prompts.repeats(at, chosen[first:]), rank, *repeats, sign * expected[at]

        for pool in pools:
            if left := set(pool).difference(chosen) or set(everyone).difference(chosen):
                chosen.append(min(sorted(left), key=order))

    take(1, everyone, worst, worst, others)
    take(-1, everyone, everyone)
    return chosen


def _rank(score: float) -> float:
    """NaN counts as the worst score."""
    return score if score == score else -math.inf


def _cut(gist: str) -> str:
    """A long text ends before a word, since the first half of a secret would not be recognised."""
    return gist if len(gist) < _GIST_CHARS else re.sub(r"[!-~]*\Z", "", gist[:_GIST_CHARS]) + "…"
