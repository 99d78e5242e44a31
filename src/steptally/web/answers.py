"""The questions that the page may ask. Each answer comes from `analysis/`, and is plain JSON."""

import base64
import math
import os
import re
import sys
import warnings
import zlib
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from steptally.analysis import attempts, charts, media, rollouts
from steptally.analysis.axes import clock_of, points_of
from steptally.analysis.catalog import Catalog
from steptally.analysis.charts import View
from steptally.analysis.comparison import last_and_best
from steptally.analysis.groups import METHODS, group_runs, short_names
from steptally.analysis.keys import by_interest, details, goal_of
from steptally.analysis.rows import ANY_KEY, Query, readings
from steptally.analysis.selection import Part, QueryError, parts_of
from steptally.analysis.spread import sample_of
from steptally.analysis.summary import Fields, describe, range_by_shard, summarise
from steptally.analysis.timeline import timeline
from steptally.errors import SteptallyError
from steptally.formats.records import SHARD
from steptally.reading.run import Run
from steptally.reading.settings import flat_config, spell
from steptally.reading.status import RunStatus
from steptally.schema.layout import HEALTH_STREAM, INTERNAL_STREAMS, STEP

MAX_RUNS = 200  # In one question.

_MAX_KEYS = 48
_MAX_SLICES = 4000
_MAX_COLUMNS = 12
_MAX_SETTING_CHARS = 200
_MAX_MARKS = 200
_PROMPTS = (
    r"(prompt|problem|question|example|task|group)_?(id|idx|index)",
    r"(prompt|question|problem|input|query)s?",
)
_notes: ContextVar[list[str]] = ContextVar("notes")


class Answers:
    """Each public method but `ask` is a question, and takes the question's fields by name."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        show = warnings.showwarning

        def note(message: Warning | str, *details: Any, **more: Any) -> None:
            """A reader warns of damage, and that belongs beside the numbers that it concerns."""
            if (notes := _notes.get(None)) is None:
                return show(message, *details, **more)
            notes.append(str(message))

        warnings.showwarning = note

    def ask(self, name: str, fields: Fields) -> Fields:
        """Return the `answer` and its `notes`, or an `error`. Their paths are relative."""
        if name == "ask" or name.startswith("_") or not hasattr(self, name):
            return {"error": f"{name} is no question."}
        _notes.set(notes := list[str]())
        try:
            reply = {"answer": getattr(self, name)(**fields)}
        except (SteptallyError, OSError) as error:
            reply = {"error": self._relative(str(error))}
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            reply = {"error": self._relative(f"the question does not fit the run: {error!r}")}
        return reply | {"notes": self._relative_notes(notes)}

    def runs(self, watch: Sequence[str] = (), listed: str = "") -> Fields:
        """Give the list of runs only if it is not the one that the page has `listed`."""
        entries, watched = self._catalog.entries(), {}
        for name in filter(entries.__contains__, watch[: 2 * MAX_RUNS]):
            status, versions = entries[name].poll()
            problem = status.problem and self._relative(status.problem)
            state: Fields = {"status": _state(status), "problem": problem, "alerts": status.alerts}
            watched[name] = state | {"last_step_time": status.last_step_time, "parts": versions}
        answer: Fields = {"watched": watched, "listed": str(hash(tuple(entries)))}
        if answer["listed"] != listed:
            answer["title"] = self._catalog.top.name
            answer["runs"] = [(n, e.number, e.modified_ns / 1e9) for n, e in entries.items()]
        return answer

    def legend(self, runs: Sequence[str], by: Sequence[str] = ()) -> Fields:
        readers = {name: self._catalog.open(name) for name in runs[:MAX_RUNS]}
        names = {str(run.path): name for name, run in readers.items()}
        settings = short_names([*readers.values()], with_folders=False)
        groups, notes = group_runs([*readers.values()], by)
        _notes.get().extend(notes)
        return {
            "settings": {names[path]: text for path, text in settings.items()},
            "entries": list({key: None for run in readers.values() for key in flat_config(run)}),
            "groups": [(each.name, [names[str(run.path)] for run in each.runs]) for each in groups],
            "methods": METHODS,
        }

    def table(self, run: str, match: str = "") -> Fields:
        """Give a run's settings, and the last and best values of its foremost keys that match."""
        reader = self._catalog.open(run)
        parts = [part for part in parts_of(reader) if part.stream not in INTERNAL_STREAMS]
        values: Fields = {}
        for part in parts:
            if part.stream is None or ":" in match or not values:
                values |= _values(part, match)
        config = {key: _brief(spell(value)) for key, value in flat_config(reader).items()}
        status = self._catalog.entries()[run].poll()[0]
        step = status.step
        if step is None:  # Another tool's log has no status that would tell.
            step = max((own["last_step"] or 0 for own in values.values()), default=None)
        state = {"status": _state(status), "alerts": status.alerts, "time": status.last_step_time}
        return {"config": config, "values": values, "step": step, **state}

    def run(self, run: str) -> Fields:
        whole = Run(reader := self._catalog.open(run))
        config = {k: v if isinstance(v, str) else spell(v) for k, v in flat_config(reader).items()}
        described = {"config": config, "summary": whole.summary, "attempts": whole.attempts}
        return described | {
            "streams": whole.streams,
            "shards": whole.shards,
            "alerts": whole.alerts,
        }

    def keys(self, run: str, stream: str = "") -> Fields:
        keys = charts.describe_keys(part := self._catalog.open(run, stream))
        names = [*keys["numbers"], *keys["texts"]]
        prompts = (name for form in _PROMPTS for name in names if re.fullmatch(form, name))
        # The index cannot tell an array from a long text, so the first row has to.
        first = next(part.rows(), {}) if keys["texts"] != keys["labels"] else {}
        texts = [key for key in keys["texts"] if not _is_array(first.get(key))]
        shard = [SHARD] * (keys["shards"] > 1)
        return keys | {
            "prompt": next(prompts, ""),
            "labels": [*keys["labels"], *shard],
            "groupings": [*texts, *shard, *keys["numbers"]],
        }

    def curves(
        self, run: str, keys: list[str], stream: str = "", have: Sequence[str] = (), **view: Any
    ) -> Fields:
        found = charts.run_charts(self._catalog.open(run), stream, keys[:_MAX_KEYS], _view(view))
        return {key: self._chart(chart, have) for key, chart in found.items()}

    def groups(
        self,
        runs: Sequence[str],
        by: Sequence[str],
        keys: list[str],
        stream: str = "",
        stat: str = "mean",
        have: Sequence[str] = (),
        **view: Any,
    ) -> Fields:
        groups, _ = group_runs(list(map(self._catalog.open, runs[:MAX_RUNS])), by)
        draw = partial(charts.group_chart, groups, stream, stat=stat, view=_view(view))
        return {key: self._chart(draw(key), have) for key in keys[:_MAX_KEYS]}

    def marks(self, run: str, x: str = charts.RUN_STEP) -> Fields:
        """Give what is marked on a run's curves, and the number of rows that it dropped."""
        reader = self._catalog.open(run)
        events = [
            each
            | {"kind": "ending", "title": each["status"]}
            | {"text": "{type}: {message}".format(**each["error"]) if each["error"] else ""}
            for each in attempts.endings(reader)
        ]
        events += [
            each | {"kind": "alert"}
            for each in reader.alerts
            if each["step"] is not None and each["kind"] not in ("failed", "killed")
        ]
        shards: dict[tuple[Any, ...], set[str]] = {}
        for each in events:
            mark = tuple((name, each[name]) for name in ("kind", "step", "title", "text"))
            shards.setdefault(mark, set()).update(filter(None, [each.get("shard")]))
        marks: list[Fields] = [dict(k, shards=sorted(v)) for k, v in shards.items()][-_MAX_MARKS:]
        axis = marks and x != charts.RUN_STEP and charts.read_axis(reader, reader, x)
        points = points_of(axis) if axis else None
        for each in marks:
            each["x"] = np.interp(each["step"], *points) if points else each["step"]
        dropped = sum(attempt.get("dropped", 0) for attempt in Run(reader).attempts)
        if health := reader.streams().get(HEALTH_STREAM):  # A live or killed attempt has no count.
            counts = (own.get("dropped") for own in health.outlines().values())
            dropped = max(dropped, sum(own.highest[0] for own in counts if own and own.highest))
        return {"marks": marks if axis or x == charts.RUN_STEP else [], "dropped": dropped}

    def rows(
        self,
        run: str,
        stream: str = "",
        step: float | None = None,
        where: Sequence[str] = (),
        search: str = "",
        sort: str = "",
        descending: bool = False,
        group: str = "",
        **page: Any,
    ) -> Fields:
        if unclear := [text for text in where if not readings(text)]:
            raise QueryError(
                f"{unclear[0]!r} is no condition. Write one as reward<0.5 or task=math."
            )
        part = self._catalog.open(run, stream)
        clock, taken = clock_of(part), charts.outlines_of(part)
        # The page shows these names, so they serve in a filter unless the rows have their own.
        shard = {"shard": SHARD} if part.shards else {}
        for name, key in {"step": clock, "row": STEP, **shard}.items():
            if name not in taken:
                where = [re.sub(rf"^\s*{name}(?=\s*[<>=!~])", key, text) for text in where]
        if any(readings(text)[-1].key == clock for text in where):
            page["all_steps"] = True
        conditions = [*where, *[f"{ANY_KEY}~{search}"] * bool(search)]
        query = Query(conditions, (), sort or None, descending, [group] * bool(group))
        if page.get("same") and step is not None and "start" not in page:
            # A prompt's list opens a little before the step that it was asked for from.
            earlier = replace(query, where=[*conditions, f"{clock}<{step}"])
            count = rollouts.page_of(part, earlier, step, **page, start=sys.maxsize)["total"]
            page["start"] = max(count - rollouts.PAGE_ROWS // 3, 0)
        span = {"start": page.get("start", 0), "all_steps": page.get("all_steps", False)}
        return rollouts.page_of(part, query, step, **page) | span

    def sample(self, run: str, stream: str, **choice: Any) -> Fields:
        return sample_of(self._catalog.open(run, stream), **choice)

    def row(self, run: str, item: str, stream: str = "") -> Fields:
        return rollouts.row_of(self._catalog.open(run, stream), item)

    def media(self, run: str, item: str, stream: str = "", step: float | None = None) -> Fields:
        return media.media_at(self._catalog.open(run, stream), item, step)

    def histogram(self, run: str, item: str, stream: str = "", step: float | None = None) -> Fields:
        return media.histograms(self._catalog.open(run, stream), item, step)

    def file(self, run: str, item: str, stream: str = "", shard: str | None = None) -> Fields:
        return media.read_file(self._catalog.open(run), stream, shard, item)

    def timeline(self, run: str, step: float | None = None, count: int = 1) -> Fields:
        return timeline(self._catalog.open(run), step, max(count, 1))

    def _chart(self, chart: Fields, have: Sequence[str]) -> Fields:
        lines = [_only_what_is_new(line, have) for line in chart["lines"]]
        return {"lines": lines, "notes": self._relative_notes(chart["notes"])}

    def _relative_notes(self, notes: list[str]) -> list[str]:
        return list(dict.fromkeys(map(self._relative, notes)))

    def _relative(self, text: str) -> str:
        top = self._catalog.top
        return text.replace(f"{top}{os.sep}", "") if top.name else text


def as_json(value: Any) -> Any:
    """Return plain data. A number that a browser would spoil becomes text, and bytes base64."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, int):
        return value if abs(value) <= 2**53 else str(value)
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value


def _is_array(value: Any) -> bool:
    """A chat is a list too, but rows may well share one as their prompt."""
    return isinstance(value, list) and not any(isinstance(item, dict) for item in value)


def _state(status: RunStatus) -> str:
    return "hung" if status.is_hung else status.status


def _view(fields: Fields) -> View:
    view = View(**fields)
    if not (0 <= view.smooth < 1 and 0 < view.slices <= _MAX_SLICES and view.start <= view.end):
        raise QueryError("the smoothing must be from 0 to under 1, and a range must not be empty.")
    return view


def _brief(setting: str) -> str:
    """Settings that differ only after the cut still differ."""
    if len(setting) <= _MAX_SETTING_CHARS:
        return setting
    return f"{setting[:_MAX_SETTING_CHARS]}… #{zlib.crc32(ascii(setting).encode()):08x}"


def _values(part: Part, match: str) -> Fields:
    summaries = summarise(part.run).keys
    minor = set() if match else details(summaries)
    fitting = [key for key in summaries if match.lower() in part.label(key).lower()]
    keys = by_interest(key for key in fitting if summaries[key].is_numeric and key not in minor)
    found = {}
    for key in keys[:_MAX_COLUMNS]:
        fields = describe(summaries[key], partial(last_and_best, goal=(goal := goal_of(key))))
        ends = range_by_shard(fields, "last") if fields["last"] is None else None
        found[part.label(key)] = fields | {"goal": goal, "by_shard": None, "range": ends}
    return found


def _only_what_is_new(line: Fields, have: Sequence[str]) -> Fields:
    """A tag names a line's first points. Those of a tag that the page has are not sent again."""
    arrays = {name: values for name, values in line.items() if isinstance(values, np.ndarray)}

    def tag(count: int) -> str:
        return f"{count}.{zlib.crc32(b''.join(own[:count].tobytes() for own in arrays.values()))}"

    counts = {int(each.partition(".")[0]) for each in have}
    kept = max((count for count in counts if tag(count) in have), default=0)
    news = {name: values[kept:] for name, values in arrays.items()}
    return line | news | {"tag": tag(line["settled"]), "after": tag(kept) if kept else None}
