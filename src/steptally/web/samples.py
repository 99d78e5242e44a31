"""A report's sample of rollouts, media and timelines: a few steps of each, within a budget."""

import json
import math
import zlib
from typing import Any

import numpy as np

from steptally.analysis.catalog import Catalog
from steptally.analysis.summary import Fields
from steptally.web.answers import Answers, as_json

# The answer to `keys`, for each run and stream.
Parts = dict[tuple[str, str], Fields]
# A reply, after the parts of its question by which the page finds it.
Filed = tuple[list[Any], Fields]

_BYTES = {"rollouts": 600_000, "media": 400_000, "timelines": 150_000}  # Compressed.
_ROWS_AT_EACH_END = 3


class Collection:
    """The replies that a report will carry."""

    def __init__(self, catalog: Catalog) -> None:
        self._answers = Answers(catalog)
        self.replies: list[Filed] = []
        self.notes: list[str] = []
        self.room = math.inf

    def ask(self, name: str, **fields: Any) -> Filed:
        identity = [name, *map(fields.get, ("run", "stream", "item", "shard"))]
        return identity, self._answers.ask(name, fields)

    def keep(self, name: str, **fields: Any) -> Any:
        self.replies.append(filed := self.ask(name, **fields))
        return filed[1].get("answer")

    def keep_if_room(self, replies: list[Filed]) -> bool:
        size = len(zlib.compress(json.dumps(as_json(replies)).encode()))
        if has_room := size <= self.room:
            self.replies += replies
            self.room -= size
        return has_room


def add_samples(found: Collection, runs: list[str], parts: Parts) -> None:
    kinds: dict[str, list[_Sample]] = {kind: [] for kind in _BYTES}
    for (run, stream), keys in parts.items():
        part = {"run": run, "stream": stream}
        if stream and keys["texts"] and not stream.startswith("_"):
            kinds["rollouts"].append(_Sample(found, "rows", part | {"sort": keys["score"]}))
        for item in (*keys["files"], *keys["histograms"], *(() if stream else keys["texts"])):
            name = "histogram" if item in keys["histograms"] else "media"
            kinds["media"].append(_Sample(found, name, part | {"item": item}))
    kinds["timelines"] = [_Sample(found, "timeline", {"run": run}) for run in runs]
    for kind, samples in kinds.items():
        found.room = _BYTES[kind]
        # Each round adds a step to every sample, so that all runs lose alike if the room ends.
        for which in ("last", "dip", "first", "middle"):
            for sample in samples:
                sample.add(which)
        if counts := [len(sample.places) for sample in samples if sample.has_steps]:
            rows = f", with the {_ROWS_AT_EACH_END} worst and best of each" * (kind == "rollouts")
            left = f" {counts.count(0)} of {len(counts)} had no room." * (0 in counts)
            found.notes.append(f"Of the {kind}, it has up to {max(counts)} steps{rows}.{left}")


class _Sample:
    """One question, asked at a few steps."""

    def __init__(self, found: Collection, name: str, fields: Fields) -> None:
        self._found, self._name, self._fields = found, name, fields
        self._part = {key: fields.get(key) for key in ("run", "stream")}
        self.places: list[Fields] = []
        self.has_steps = True
        self._goes_on = True

    def add(self, which: str) -> None:
        if not self._goes_on or (which == "dip" and not self._fields.get("sort")):
            return
        fields = self._fields | {"step": self._step(which)}
        replies = [self._found.ask(self._name, **fields)]
        if not (answer := replies[0][1].get("answer")):
            self._found.replies += replies  # The page shows the error.
            self._goes_on, self.has_steps = False, bool(self.places)
        elif all(place["step"] != answer["place"]["step"] for place in self.places):
            replies += self._rows(answer, fields) if self._name == "rows" else []
            holders = [*answer.get("items", ()), *(own.get("answer", {}) for _, own in replies)]
            for each in holders:
                shard = each.get("row", {}).get("_shard", each.get("shard"))
                for path in each.get("files", {}).values():
                    replies.append(self._found.ask("file", **self._part, item=path, shard=shard))
            self._goes_on = self._found.keep_if_room(replies)
            if self._goes_on:
                self._link(answer["place"])

    def _step(self, which: str) -> float | None:
        if which == "last":
            return None
        first, last = self.places[0]["first"], self.places[0]["last"]
        if which != "dip":
            return float(first if which == "first" else (first + last) / 2)
        # The dip is the step whose score is furthest below the best before it.
        _, reply = self._found.ask("curves", **self._part, keys=[self._fields["sort"]])
        lines = [line for chart in reply.get("answer", {}).values() for line in chart["lines"]]
        for x, y in ((line["x"], line["y"]) for line in lines if line["kind"] == "value"):
            return float(x[(np.maximum.accumulate(y) - y).argmax()])
        return None

    def _rows(self, answer: Fields, fields: Fields) -> list[Filed]:
        """Leave only both ends of the order in a page, and return their whole rows."""
        _, reply = self._found.ask("rows", **fields, descending=True)
        best = reply.get("answer", answer)["rows"][:_ROWS_AT_EACH_END]
        rows = {row["id"]: row for row in (*answer["rows"][:_ROWS_AT_EACH_END], *best[::-1])}
        answer["rows"] = list(rows.values())
        return [self._found.ask("row", **self._part, item=row_id) for row_id in rows]

    def _link(self, new: Fields) -> None:
        """The page's arrows must move among the steps that the report has."""
        self.places.append(new)
        ordered = sorted(self.places, key=lambda place: place["step"])
        steps = [None, *(place["step"] for place in ordered), None]
        for at, place in enumerate(ordered):
            place |= {"previous": steps[at], "next": steps[at + 2]}
