"""A report's sample of rollouts, media and timelines: a few steps of each, within a budget."""

import json
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from steptally.analysis.catalog import Catalog
from steptally.analysis.summary import Fields
from steptally.util.masking.names import PLAIN, level_of
from steptally.web.answers import Answers, as_json
from steptally.web.privacy import without_token_ids

# The answer to `keys`, for each run and stream.
Parts = dict[tuple[str, str], Fields]
# A reply, after the parts of its question by which the page finds it.
Filed = tuple[list[Any], Fields]

_BYTES = {"rollouts": 600_000, "media": 400_000, "timelines": 150_000}  # Compressed.
_WITH_LOGGED_LISTS = ("row", "media", "run")


class Collection:
    """The replies that a report will carry."""

    def __init__(self, catalog: Catalog) -> None:
        self._answers = Answers(catalog)
        self.replies: list[Filed] = []
        self.notes: list[str] = []
        self.room = math.inf

    def ask(self, name: str, **fields: Any) -> Filed:
        identity = [name, *map(fields.get, ("run", "stream", "item", "shard"))]
        reply = self._answers.ask(name, fields)
        # This comes before the reply is weighed, so that the ids take no room from the sample.
        return identity, without_token_ids(reply) if name in _WITH_LOGGED_LISTS else reply

    def keep(self, name: str, **fields: Any) -> Any:
        self.replies.append(filed := self.ask(name, **fields))
        return filed[1].get("answer")

    def keep_if_room(self, replies: list[Filed]) -> bool:
        size = len(zlib.compress(json.dumps(as_json(replies)).encode()))
        if has_room := size <= self.room:
            self.replies += replies
            self.room -= size
        return has_room


def add_samples(
    found: Collection, runs: list[str], parts: Parts, splits: dict[str, str], steps: Sequence[int]
) -> None:
    """Also give each stream of rollouts its `category`, the key that groups them at every step."""
    kinds: dict[str, list[_Sample]] = {kind: [] for kind in _BYTES}
    for (run, stream), keys in parts.items():
        part = {"run": run, "stream": stream}
        if stream and keys["texts"] and not stream.startswith("_"):
            dip = _dip(found, part, keys["score"]) if keys["score"] else None
            fields = part | {name: keys[name] for name in ("score", "prompt", "labels")}
            _, reply = found.ask("sample", **fields, step=[*steps, dip][0], by=splits.get(stream))
            keys["category"] = by = reply.get("answer", {}).get("by", "")
            kinds["rollouts"].append(_Sample(found, "sample", fields | {"by": by}, dip))
        # A text's answer does not have its key, by which a secret would be known.
        texts = [] if stream else [key for key in keys["texts"] if level_of(key) == PLAIN]
        for item in (*keys["files"], *keys["histograms"], *texts):
            name = "histogram" if item in keys["histograms"] else "media"
            kinds["media"].append(_Sample(found, name, part | {"item": item}))
    kinds["timelines"] = [_Sample(found, "timeline", {"run": run}) for run in runs]
    rounds: list[str | int] = [*steps, "dip", "last", "first", "middle"]
    for kind, samples in kinds.items():
        found.room = _BYTES[kind]
        # Each round adds a step to every sample, so that all runs lose alike if the room ends.
        for which in rounds:
            for sample in samples:
                sample.add(which)
        if counts := [len(sample.places) for sample in samples if sample.has_steps]:
            rows = ", and a few bad and good rows of each" * (kind == "rollouts")
            left = f" {counts.count(0)} of {len(counts)} had no room." * (0 in counts)
            found.notes.append(f"Of the {kind}, it has up to {max(counts)} steps{rows}.{left}")
    for step in steps:
        if lack := sum(not sample.has(step) for sample in kinds["rollouts"]):
            found.notes.append(f"{lack} stream(s) have no rollouts of step {step}, or had no room.")


def _dip(found: Collection, part: Fields, score: str) -> float | None:
    """Return the step whose score is furthest below the best before it."""
    _, reply = found.ask("curves", **part, keys=[score])
    lines = [line for chart in reply.get("answer", {}).values() for line in chart["lines"]]
    for x, y in ((line["x"], line["y"]) for line in lines if line["kind"] == "value"):
        return float(x[(np.maximum.accumulate(y) - y).argmax()])
    return None


class _Sample:
    """One question, asked at a few steps."""

    def __init__(
        self, found: Collection, name: str, fields: Fields, dip: float | None = None
    ) -> None:
        self._found, self._name, self._fields, self._dip = found, name, fields, dip
        self._part = {key: fields.get(key) for key in ("run", "stream")}
        self.places: list[Fields] = []
        self.has_steps = True
        self._goes_on = True

    def has(self, step: float) -> bool:
        return any(place["step"] == step for place in self.places)

    def add(self, which: str | int) -> None:
        if not self._goes_on or (which == "dip" and self._dip is None):
            return
        replies = [self._found.ask(self._name, **self._fields, step=self._step(which))]
        if not (answer := replies[0][1].get("answer")):
            self._found.replies += replies  # The page shows the error.
            self._goes_on, self.has_steps = False, bool(self.places)
        elif not self.has(answer["place"]["step"]):
            ids = [row["id"] for row in answer.get("rows", ())]
            replies += [self._found.ask("row", **self._part, item=each) for each in ids]
            holders = [*answer.get("items", ()), *(own.get("answer", {}) for _, own in replies)]
            for each in holders:
                shard = each.get("row", {}).get("_shard", each.get("shard"))
                for path in each.get("files", {}).values():
                    replies.append(self._found.ask("file", **self._part, item=path, shard=shard))
            self._goes_on = self._found.keep_if_room(replies)
            if self._goes_on:
                self._link(answer["place"])

    def _step(self, which: str | int) -> float | None:
        if isinstance(which, int):
            return which
        if which in ("dip", "last"):
            return self._dip if which == "dip" else None
        first, last = self.places[0]["first"], self.places[0]["last"]
        return float(first if which == "first" else (first + last) / 2)

    def _link(self, new: Fields) -> None:
        """The page's arrows must move among the steps that the report has."""
        self.places.append(new)
        ordered = sorted(self.places, key=lambda place: place["step"])
        steps = [None, *(place["step"] for place in ordered), None]
        for at, place in enumerate(ordered):
            place |= {"previous": steps[at], "next": steps[at + 2]}
