"""What `plot` draws: a panel for each key, with a curve for each run or group of runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

from steptally.analysis import seeds
from steptally.analysis.axes import against, step_metrics_of
from steptally.analysis.curves import Curve, make_curve
from steptally.analysis.groups import Group
from steptally.analysis.keys import by_interest, details
from steptally.analysis.selection import Part, QueryError, no_such_key
from steptally.analysis.series import Reduced, read_series
from steptally.analysis.splits import split_series
from steptally.analysis.summary import summarise
from steptally.formats.records import suggest
from steptally.schema.layout import HEALTH_STREAM
from steptally.schema.wandb_record import definition_of

_DEFAULT_PANELS = 6
_MAX_PANELS = 48
_CHANGES, _IS_FLAT, _IS_DETAIL = range(3)

# By the panel's title: for each run, its name, the part that holds the key, and the key.
_Choice = dict[str, list[tuple[str, Part, str]]]
# A title, and the key on the x axis if that is not the step.
Panel = tuple[str, str | None]


@dataclass
class Plot:
    """Reads the curves of some runs. What it leaves out, it says in `notes`."""

    # Each with its run's name.
    parts: list[tuple[str, Part]]
    groups: list[Group]
    # What the legend calls a run, where that is not its name.
    names: Mapping[str, str]
    stat: str
    smooth: float
    log: bool
    last_run: bool
    by_shard: bool
    # The key for each of whose values a run gets a curve.
    split_by: str | None = None
    notes: list[str] = field(default_factory=list)
    _colours: dict[str, int] = field(default_factory=dict)

    def panels(self, patterns: Sequence[str]) -> dict[Panel, list[Curve]]:
        """Without patterns, choose the keys that say most about the runs."""
        read_axis = cache(lambda run, key: read_series(run, [key], last_run=self.last_run).get(key))
        panels: dict[Panel, list[Curve]] = {}
        for pattern in tuple(patterns) or (None,):
            found: dict[Panel, dict[str, Reduced]] = {}
            for title, members in self._choose(pattern).items():
                for name, part, key in members:
                    if not (reduced := self._read(part, key)):
                        continue
                    self.notes += reduced.notes
                    axis = None if self.split_by else definition_of(key, step_metrics_of(part.run))
                    # An axis that was defined and never logged would leave nothing to draw.
                    if places := axis and read_axis(part.run, axis):
                        reduced = against(reduced, places)
                    found.setdefault((title, axis if places else None), {})[name] = reduced
            drawn = {panel: self._curves(panel[0], by_run) for panel, by_run in found.items()}
            if not any(drawn.values()):
                raise self._why_none(pattern or "*")
            panels |= {panel: curves for panel, curves in drawn.items() if curves}
        return panels

    def _read(self, part: Part, key: str) -> Reduced | None:
        if self.split_by:
            return split_series(part.run, key, self.split_by.removeprefix(part.label("")))
        return read_series(part.run, [key], last_run=self.last_run, by_shard=self.by_shard).get(key)

    def _why_none(self, pattern: str) -> QueryError:
        found = [
            p for own in self._numeric_keys[0].values() for _, p, k in own if p.matches(k, pattern)
        ]
        if not (found and self.split_by):
            return no_such_key(pattern, self._numeric_keys[0])
        hint = suggest(self.split_by, list({k: None for part in found for k in part.run.metrics()}))
        return QueryError(f"no row that has {pattern!r} has {self.split_by!r} too. {hint}")

    def _curves(self, title: str, by_run: dict[str, Reduced]) -> list[Curve]:
        if not self.groups:
            colours = self._colours
            return [
                make_curve(
                    name, colours.setdefault(name, len(colours)), line, self.smooth, log=self.log
                )
                for run, reduced in by_run.items()
                for name, line in reduced.named(self.names.get(run, run)).items()
            ]
        tracks = seeds.as_tracks(by_run, title, self.notes)
        return [
            seeds.group_curve(
                group,
                title,
                group.own(tracks),
                index,
                self.notes,
                stat=self.stat,
                weight=self.smooth,
                log=self.log,
            )
            for index, group in enumerate(self.groups if tracks else ())
        ]

    def _choose(self, pattern: str | None) -> _Choice:
        if pattern is not None and not set(pattern) & set("*?["):
            choice: _Choice = {}  # No need to scan for the keys: only this one is read.
            for name, part in self.parts:
                key = pattern.removeprefix(part.label(""))
                choice.setdefault(part.label(key), []).append((name, part, key))
            return choice
        choice, kinds = self._numeric_keys
        if pattern is None:
            best = min(kinds.values(), default=_CHANGES)
            titles = by_interest(title for title in choice if kinds[title] == best)
        else:
            titles = [t for t, [(_, part, key), *_] in choice.items() if part.matches(key, pattern)]
        shown = titles[: _DEFAULT_PANELS if pattern is None else _MAX_PANELS]
        if (total := len(choice if pattern is None else titles)) > len(shown):
            self.notes.append(f"showing {len(shown)} of {total} keys; choose others with --key.")
        return {title: choice[title] for title in shown}

    @cached_property
    def _numeric_keys(self) -> tuple[_Choice, dict[str, int]]:
        """Every key that has numbers, and whether it changes, is flat or is a detail."""
        choice: _Choice = {}
        kinds: dict[str, int] = {}
        for name, part in self.parts:
            summaries = summarise(part.run).keys
            minor = set(summaries) if part.stream == HEALTH_STREAM else details(summaries)
            for key, summary in summaries.items():
                if summary.is_numeric:
                    title = part.label(key)
                    choice.setdefault(title, []).append((name, part, key))
                    kind = _IS_DETAIL if key in minor else _IS_FLAT if summary.is_flat else _CHANGES
                    kinds[title] = min(kind, kinds.get(title, kind))
        return choice, kinds
